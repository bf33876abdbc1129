# Right everywhere, but slow on a GPU.
#   node-check examples/broken/host_sync.yaml device=cuda
defaults:
  - override /model: custom
  - override /dataset: table

dataset: {path: spring.csv}
model: {_target_: springs.HostSync}
