# Mean squared error of logarithms.
name: log
