# The classical Runge-Kutta method, with a fixed step.
name: rk4
rtol: null  # These clear tolerances that an experiment set for an adaptive method.
atol: null
