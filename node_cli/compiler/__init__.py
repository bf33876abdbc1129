"""Compiles a torch function and its derivative to C. Knows nothing of ODEs."""
