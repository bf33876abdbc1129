# Mean squared error of logarithms.
name: log
minimize: null  # Clears the objective that an experiment set.
