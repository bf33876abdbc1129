# dopri5, which gives way to the stiff method where a solve needs it, and is tightened if it is too coarse.
name: auto
step: null  # Clears a step that an experiment set for a fixed-step method.
