# Prey x and predators y, with a little noise.
kind: simulated
states: {x: 3.146, y: 1.542}
parameters: {alpha: 1.3, beta: 0.9, gamma: 0.8, delta: 1.8}
equations:
  x: alpha*x - beta*x*y
  y: gamma*x*y - delta*y
until: 5
samples: 21
relative_noise: 0.005
