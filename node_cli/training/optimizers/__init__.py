"""Optimisers over one flat vector. A step changes their state only once it is whole."""
