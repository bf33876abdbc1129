"""The native engine: a hand-written C step loop around compiled model functions."""
