# Picks the stages and prints them.
name: auto
lr: null  # Clears a rate that an experiment set for adam or sgd.
