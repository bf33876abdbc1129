# @package _global_
# Learn gravity and restitution from noisy heights of a bouncing ball.
defaults:
  - override /model: equations
  - override /dataset: ball

model:
  states: {h: h0, v: 0}
  parameters:
    g: {init: 7, min: 0}
    e: {init: 0.7, min: 0, max: 1}
    h0: {init: 9, min: 0}
  equations: {h: v, v: -g}
  observe: {height: h}
  events:
    bounce: {when: h, direction: down, set: {v: -e*v}}
