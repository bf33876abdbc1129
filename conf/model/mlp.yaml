# A black-box network as the whole field.
kind: mlp
