# An implicit, L-stable, adaptive method.
name: stiff
step: null  # Clears a step that an experiment set for a fixed-step method.
