# The explicit midpoint rule, with a fixed step.
name: midpoint
rtol: null  # These clear tolerances that an experiment set for an adaptive method.
atol: null
