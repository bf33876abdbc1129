# The gradient of backprop, in less memory.
name: checkpoint
