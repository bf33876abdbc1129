# Mean length of each sample's error.
name: norm
