# Euler's method, with a fixed step.
name: euler
rtol: null  # These clear tolerances that an experiment set for an adaptive method.
atol: null
