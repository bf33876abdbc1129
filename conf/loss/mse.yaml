# Mean squared error.
name: mse
