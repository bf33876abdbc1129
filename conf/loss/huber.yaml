# Squared error near zero, absolute error beyond delta.
name: huber
