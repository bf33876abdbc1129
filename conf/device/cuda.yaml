# An NVIDIA GPU.
name: cuda
