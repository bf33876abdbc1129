"""The checks of a model and its solves, a file for each finding."""
