"""Tasks, losses, optimisers, stages and checkpoints."""
