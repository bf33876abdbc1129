# A test mass around a Schwarzschild black hole: radial phase chi and azimuth phi.
kind: simulated
states: {chi: pi, phi: 0}
parameters: {p: 8, M: 1, e: 0.9}
define:
  c: cos(chi)
  N: (p - 2 - 2*e*c) * (1 + e*c)^2
  D: sqrt((p - 2)^2 - 4*e^2)
equations:
  chi: N * sqrt(p - 6 - 2*e*c) / (M * p^2 * D)
  phi: N / (M * p^1.5 * D)
until: 21300
samples: 853
plane:
  - p * M * cos(phi) / (1 + e*c)
  - p * M * sin(phi) / (1 + e*c)
