# The orbit's rates of change, as a table to regress on.
defaults:
  - orbit

observe:
  chi: chi
  chi_rate: N * sqrt(p - 6 - 2*e*c) / (M * p^2 * D)
  phi_rate: N / (M * p^1.5 * D)
plane: null
