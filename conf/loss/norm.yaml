# Mean length of each sample's error.
name: norm
minimize: null  # Clears the objective that an experiment set.
