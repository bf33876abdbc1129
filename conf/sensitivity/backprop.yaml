# The exact gradient of the steps taken.
name: backprop
