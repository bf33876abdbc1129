# The CPU.
name: cpu
