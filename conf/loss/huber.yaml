# Squared error near zero, absolute error beyond delta.
name: huber
minimize: null  # Clears the objective that an experiment set.
