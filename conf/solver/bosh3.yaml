# Bogacki-Shampine 3(2), adaptive.
name: bosh3
step: null  # Clears a step that an experiment set for a fixed-step method.
