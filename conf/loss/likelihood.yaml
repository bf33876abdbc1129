# Minus the log-likelihood, with the noise of each column under `noise`.
name: likelihood
minimize: null  # Clears the objective that an experiment set.
