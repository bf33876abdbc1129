"""NVRTC through ctypes. It compiles CUDA to PTX with no GPU and no driver."""

import ctypes
import importlib.util
from functools import cache
from pathlib import Path


@cache
def library():
    """None where NVIDIA's wheel is not installed."""
    spec = importlib.util.find_spec("nvidia")
    folders = map(Path, spec.submodule_search_locations) if spec else ()
    path = next((path for folder in folders for path in folder.glob("*/lib/libnvrtc.so*")), None)
    if path is None:
        return None
    for builtins in path.parent.glob("libnvrtc-builtins.so*"):  # NVRTC opens it by name, off the search path.
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(path))


def _text(program, kind):
    size = ctypes.c_size_t()
    getattr(library(), f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value + 1)
    getattr(library(), f"nvrtcGet{kind}")(program, text)
    return text.value.decode()


def compile_to_ptx(source, options):
    """The PTX, which is empty after an error, and the log."""
    program, words = ctypes.c_void_p(), (ctypes.c_char_p * len(options))(*(o.encode() for o in options))
    assert (
        library().nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"code.cu", 0, None, None) == 0
    )
    try:
        failed = library().nvrtcCompileProgram(program, len(options), words)
        return "" if failed else _text(program, "PTX"), _text(program, "ProgramLog")
    finally:
        library().nvrtcDestroyProgram(ctypes.byref(program))
