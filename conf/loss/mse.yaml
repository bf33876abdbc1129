# Mean squared error.
name: mse
minimize: null  # Clears the objective that an experiment set.
