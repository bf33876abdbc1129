"""NVRTC's work is cached, is announced, and can be interrupted."""

import re
import signal
import subprocess

import pytest

from node_cli import interrupt, notices, phases
from node_cli.compiler import nvrtc

SOURCE = 'extern "C" __global__ void set(int *x) { *x = VALUE; }'


@pytest.fixture
def heard(stand_in, tmp_path, monkeypatch):
    """The notices, with an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with notices.listening((lines := []).append):
        yield lines


def build(value=1, capability=75, includes=()):
    return nvrtc.build_image(SOURCE.replace("VALUE", str(value)), capability, includes, "a test")


def test_a_cubin_is_reused_until_its_source_headers_or_architecture_change(heard, tmp_path):
    first, again = build(), build()
    assert (first.cached, again.cached) == (False, True) and again.cubin == first.cubin != b""
    (line,) = heard
    assert re.fullmatch(
        r"Compiling CUDA kernel \w{4}, for a test on sm_75\. Later runs will reuse it\.", line
    )
    assert not build(value=2).cached and not build(capability=80).cached
    for name in ("one", "two"):
        (headers := tmp_path / name).mkdir()
        (headers / "any.h").write_text(f"/* {name} */")
        assert not build(includes=[headers]).cached


def test_a_damaged_cubin_is_built_again(heard, tmp_path):
    first = build()
    (kept,) = tmp_path.rglob("*.cuda")
    kept.write_bytes(kept.read_bytes()[:-100])
    assert not (again := build()).cached and again.cubin == first.cubin


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx(heard):
    image = build(capability=990)
    assert image.architecture == f"compute_{nvrtc.installed()[1][-1]}"
    assert b".entry set" in image.loadable and image.loadable.endswith(b"\0")


def test_a_long_compilation_shows_progress(heard, monkeypatch):
    monkeypatch.setattr(phases, "PATIENCE", 0.0)
    monkeypatch.setattr(phases, "_TICK", 0.001)
    with phases.progress_shown(heard.append, "Testing"):
        build()
    assert any(line.startswith("Compiling the CUDA kernel: ") for line in heard)


def test_a_signal_ends_a_compilation_and_leaves_nothing_behind(heard, tmp_path, monkeypatch):
    workers, start = [], subprocess.Popen

    def started(*arguments, **options):
        workers.append(start(*arguments, **options))
        interrupt.requested.value = signal.SIGINT
        return workers[-1]

    monkeypatch.setattr(subprocess, "Popen", started)
    try:
        with pytest.raises(interrupt.Interrupted):
            build()
    finally:
        interrupt.requested.value = 0
    assert [each.returncode for each in workers] == [-signal.SIGKILL] * 2  # The worker and its guard.
    assert list(tmp_path.rglob("*.cuda")) == []
