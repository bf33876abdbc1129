# Three coupled states that gain c*dt after every step, where c is each trajectory's own input.
kind: simulated
states: {x: x0, y: y0, z: z0}
parameters: {decay: 0.02, turn: 0.04}
equations:
  x: -decay*x + turn*y
  y: -decay*y - turn*x + turn*tanh(z)/2
  z: -decay*z - turn*tanh(y)/2
events:
  kick: {every_step: true, set: {x: x + c*dt, y: y + c*dt, z: z + c*dt}}
inputs:
  c: {every: 20, uniform: [-0.02, 0.02]}
count: 8
uniform: {x0: [-1, 1], y0: [-1, 1], z0: [-1, 1]}
until: 80
samples: 6
step: 4
