"""Settings for a process that is a command of ours, and so nobody else's to configure."""

import atexit
import gc


def reduce_gc() -> None:
    """Importing torch makes a million lasting objects, which would be searched for garbage over and over."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
