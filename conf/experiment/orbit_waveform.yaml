# @package _global_
# Learn the same correction from the orbit's gravitational wave alone.
defaults:
  - orbit
  - override /dataset: orbit_waveform

solver:
  step: 81  # Three steps a sample.

model:
  observe:
    h: 2*sqrt(pi/5) * diff2((p / (1 + e*c))^2 * cos(2*phi))
