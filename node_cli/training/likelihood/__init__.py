"""`loss=likelihood`: noise models, their densities and Gauss-Newton weights, and priors."""
