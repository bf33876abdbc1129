"""`node-check`, and the same checks before and after training."""
