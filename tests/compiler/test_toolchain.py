"""Compilers that do not work, and disks that are full."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from node_cli.compiler import nvrtc, toolchain
from node_cli.compiler.children import ToolchainError

SOURCE = "int answer(void) { return 42; }"


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a shell script first on the path."""
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    real = shutil.which("gcc") or shutil.which("clang")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def program(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o700)

    program("gcc", f'exec "{real}" "$@"')
    return program


def test_a_compiler_that_does_not_work_is_passed_over(program, tmp_path):
    program("cc", f"echo ran >> '{tmp_path}/log'; echo 'You have not agreed to the licence.' >&2; exit 69")
    assert toolchain.build(SOURCE, 64).answer() == 42
    (tmp_path / "log").unlink()
    assert toolchain.build(SOURCE, 64).answer() == 42 and not (tmp_path / "log").exists()


def test_if_none_works_the_first_says_why(program, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    for name in ("cc", "gcc", "clang"):
        program(name, f"echo '{name} has no licence' >&2; exit 1")
    with pytest.raises(ToolchainError, match="cc failed: cc has no licence"):
        toolchain.build(SOURCE, 64)
    assert not toolchain.has_compiler()


def test_a_fault_in_the_code_is_not_held_against_the_compiler(program, tmp_path):
    program("cc", f'exec "{tmp_path}/gcc" "$@"')
    program("clang", f"touch '{tmp_path}/asked'")
    with pytest.raises(ToolchainError, match=r"compiler cc failed: .*error"):
        toolchain.build("not C", 64)
    assert not (tmp_path / "asked").exists()


@pytest.mark.parametrize(
    ("answer", "installed"), [("exit 2", False), ("echo /gone", False), ("echo /", True)]
)
def test_a_macs_stubs_are_never_run(program, tmp_path, monkeypatch, answer, installed):
    for name in ("cc", "gcc", "clang"):
        program(name, f"touch '{tmp_path}/dialog'")
    program("xcode-select", answer)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(toolchain, "_STUBS", tmp_path.resolve())
    monkeypatch.setattr(toolchain, "_has_developer_tools", toolchain._has_developer_tools.__wrapped__)
    monkeypatch.setattr(toolchain.importlib.util, "find_spec", lambda name: name == "ziglang")
    assert toolchain.find_compilers()[0][-2:] == ((str(tmp_path / "cc"),) if installed else ("ziglang", "cc"))
    assert not (tmp_path / "dialog").exists()


@pytest.mark.parametrize(
    "complaint",
    [
        "ld: final link failed: No space left on device",
        "error writing to x.s: Disk quota exceeded",
        "NoSpaceLeft",
    ],
)
def test_a_compiler_that_has_no_room_says_so(program, tmp_path, complaint):
    program("cc", f"echo '{complaint}' >&2; echo 'error: ld returned 1' >&2; exit 1")
    with pytest.raises(ToolchainError, match="no room") as raised:
        toolchain.build(SOURCE, 64)
    assert str(tmp_path) in raised.value.fix and "XDG_CACHE_HOME" in raised.value.fix


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_cache_says_so(program, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(Path, "write_text", refuse)
    monkeypatch.setattr(nvrtc, "installed", lambda: ("13.0", [80]))
    for build in (lambda: toolchain.build(SOURCE, 64), lambda: nvrtc.build_image(SOURCE, 80, (), "a test")):
        with pytest.raises(ToolchainError, match=f"no room .*{os.strerror(number)}"):
            build()


def test_nvrtc_without_room_says_so(program, monkeypatch):
    failed = subprocess.CompletedProcess([], 1, b"", b"Traceback\nOSError: No space left on device")
    monkeypatch.setattr(nvrtc, "installed", lambda: ("13.0", [80]))
    monkeypatch.setattr(nvrtc, "run_compiler", lambda *_: failed)
    with pytest.raises(ToolchainError, match="no room"):
        nvrtc.build_image(SOURCE, 80, (), "a test")
