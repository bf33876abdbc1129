"""`node-train`: training, saving and resuming."""
