"""What is done with a finished run: predicting, exporting and distilling."""
