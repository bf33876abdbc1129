# Tsitouras 5(4), adaptive.
name: tsit5
step: null  # Clears a step that an experiment set for a fixed-step method.
