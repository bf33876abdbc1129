# Levenberg-Marquardt.
name: lm
lr: null  # Clears a rate that an experiment set for adam or sgd.
