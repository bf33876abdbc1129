# Forward sensitivities.
name: forward
