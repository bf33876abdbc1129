# @package _global_
# A network steers a glider to a landing spot, through a flare and a stop at the ground.
defaults:
  - override /model: equations
  - override /dataset: scenarios
  - override /loss: objective
  - override /solver: tsit5

dataset:
  until: 60
  count: 160
  uniform: {x0: [-60, 60], y0: [-60, 60], z0: [40, 60], vx0: [-5, 5], vy0: [-5, 5]}
  validation: 0.2

solver:
  rtol: 1e-5
  atol: 1e-6

loss:
  minimize: min(distance, 200) + 2*t

model:
  states: {x: x0, y: y0, z: z0, vx: vx0, vy: vy0, vz: 0, flaring: 0}
  parameters: {g: 9.81, drag: 0.1, agility: 1.6, flare_height: 5, flare_drag: 2}
  networks:
    pilot: {inputs: [x, y, z, vx, vy, vz], hidden: [16, 16], outputs: 2}
  define:
    # The square root has no slope at zero, so a zero vector takes the other branch.
    speed_squared: vx^2 + vy^2 + vz^2
    speed: where(speed_squared > 0, sqrt(speed_squared), 0)
    distance: where(x^2 + y^2 > 0, sqrt(x^2 + y^2), 0)
    braking: drag * speed * (1 + flare_drag*flaring)
  equations:
    x: vx
    y: vy
    z: vz
    vx: agility*speed*tanh(pilot[0]) - braking*vx
    vy: agility*speed*tanh(pilot[1]) - braking*vy
    vz: -g - braking*vz
    flaring: 0
  observe: {distance: distance}
  events:
    flare: {when: z - flare_height, direction: down, set: {flaring: 1}}
    ground: {when: z, direction: down, stop: true}
