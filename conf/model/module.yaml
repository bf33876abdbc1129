# Any torch.nn.Module with loss(batch), named by _target_. It goes with dataset=custom.
kind: module
