# Mean absolute error.
name: mae
minimize: null  # Clears the objective that an experiment set.
