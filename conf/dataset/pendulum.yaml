# A frictionless pendulum's angle and momentum, from several starts.
kind: simulated
states: {angle: angle0, momentum: momentum0}
parameters: {gravity: 1}
equations:
  angle: momentum
  momentum: -gravity*sin(angle)
count: 20
uniform: {angle0: [-2, 2], momentum0: [-0.8, 0.8]}
until: 8
samples: 33
validation: 0.2
plane: [angle, momentum]
