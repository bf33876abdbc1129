"""Process-wide settings, applied when we run as a command and never when called as a library."""

import atexit
import gc


def reduce_gc() -> None:
    """Collect garbage less often, and not at exit: each pass would scan torch's million lasting objects."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
