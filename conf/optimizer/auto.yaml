# Picks the stages and prints them.
name: auto
lr: null  # These clear what an experiment set for adam, adamw or sgd.
weight_decay: null
clip: null
