# A wider orbit, seen only through its gravitational wave (Keith, Khadse and Field, 2021).
defaults:
  - orbit

parameters: {p: 100, e: 0.5}
observe:
  h: 2*sqrt(pi/5) * diff2((p / (1 + e*c))^2 * cos(2*phi))
until: 6e4
samples: 250
