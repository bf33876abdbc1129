# A torch.utils.data.Dataset of your own, named by _target_. It goes with model=module.
kind: custom
