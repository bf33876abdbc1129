# Noisy heights of a bouncing ball.
kind: simulated
states: {h: 10, v: 0}
parameters: {g: 9.81, e: 0.8}
equations: {h: v, v: -g}
observe: {height: h}
events:
  bounce: {when: h, direction: down, set: {v: -e*v}}
until: 8
samples: 161
noise: 0.05
