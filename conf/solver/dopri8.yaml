# Dormand-Prince of order 8, adaptive.
name: dopri8
step: null  # Clears a step that an experiment set for a fixed-step method.
