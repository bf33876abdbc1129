# A cubic spiral: u' = u³A for the row vector u, with A = [[-0.1, 2], [-2, -0.1]].
kind: simulated
states: {x: 2, y: 0}
parameters: {damping: 0.1, rotation: 2}
equations:
  x: -damping*x^3 - rotation*y^3
  y: rotation*x^3 - damping*y^3
until: 1.5
samples: 30
