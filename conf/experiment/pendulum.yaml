# @package _global_
# Learn a pendulum's energy with a Hamiltonian network, which conserves it by construction.
defaults:
  - override /model: hamiltonian
  - override /dataset: pendulum

model:
  hidden: [16, 16]
