# L-BFGS.
name: lbfgs
lr: null  # Clears a rate that an experiment set for adam or sgd.
