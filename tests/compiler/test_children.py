"""A compiler that never ends, and that has a child of its own."""

import os
import signal
import subprocess
import sys
import time

import pytest

from node_cli.compiler import toolchain
from node_cli.compiler.children import LIMIT_VARIABLE, ToolchainError

BUILD = """
import signal
from node_cli.compiler import children, toolchain
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
with children.compiler_threads() as pool:
    pool.submit(toolchain.build, "int x;", 64).result()
"""


@pytest.fixture
def lifeline(tmp_path, monkeypatch):
    """A pipe that the compiler and its child write to. It closes when both are dead."""
    os.mkfifo(pipe := tmp_path / "pipe")
    (compiler := tmp_path / "cc").write_text(
        f"#!/bin/sh\nexec 3>'{pipe}'\nsleep 600 &\necho begun >&3\nwait\n"
    )
    compiler.chmod(0o700)
    monkeypatch.setenv("CC", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        yield reader


def comes(lifeline, expected):
    """An open pipe with nothing in it reads as None, and one with no writer as empty."""
    deadline = time.monotonic() + 60
    while lifeline.read(100) != expected:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def test_a_compiler_is_ended_at_its_time_limit(lifeline, monkeypatch, tmp_path):
    monkeypatch.setenv(LIMIT_VARIABLE, "0.5")
    with pytest.raises(ToolchainError, match=r"did not finish in 0\.5 s") as raised:
        toolchain.build("int x;", 64)
    assert LIMIT_VARIABLE in raised.value.fix
    assert comes(lifeline, b"begun\n") and comes(lifeline, b"")
    assert list((tmp_path / "node-train" / "compiled").iterdir()) == []


def test_a_limit_that_is_no_time_is_refused(lifeline, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "soon")
    with pytest.raises(ToolchainError, match="not a number above zero"):
        toolchain.build("int x;", 64)


@pytest.mark.exhaustive
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_compiler_and_its_children_die_with_the_process(lifeline, number):
    with subprocess.Popen([sys.executable, "-c", BUILD], stderr=subprocess.DEVNULL) as process:
        try:
            assert comes(lifeline, b"begun\n")
            process.send_signal(number)
            assert process.wait(60) == -number
        finally:
            process.kill()
    assert comes(lifeline, b"")
