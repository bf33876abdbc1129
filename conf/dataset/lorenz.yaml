# One noisy path on the attractor of Lorenz's (1963) convection model.
kind: simulated
states: {x: -8, y: 7, z: 27}
parameters: {sigma: 10, rho: 28, beta: 2.6666666666666667}
equations:
  x: sigma*(y - x)
  y: x*(rho - z) - y
  z: x*y - beta*z
until: 24
samples: 1201
noise: 0.5
plane: [x, z]
