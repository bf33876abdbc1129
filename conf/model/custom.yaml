# A torch.nn.Module of your own, named by _target_.
kind: custom
