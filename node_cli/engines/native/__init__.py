"""The native engine: the C solver core, on threads, around compiled model functions."""
