"""A kernel that is wrong, or cannot be built or loaded, never gives a run its numbers."""

import re

import pytest

from node_cli.compiler import nvrtc
from node_cli.compiler.toolchain import ToolchainError
from node_cli.engines.native.cuda import source
from tests.cuda.rig import decay

SHORT = ("optimizer=adam", "train.steps=2")
INVALID_IMAGE, OUT_OF_MEMORY, DRIVER_MISMATCH, UNHEARD_OF = 200, 2, 803, 987


def miscompiled(function):
    """An edit of the PTX, after which the function's products are sums."""

    def edit(ptx):
        body = re.search(rf"\.func \w*{function}\w*\([^)]*\)\s*\{{.*?\n\}}", ptx, re.DOTALL)
        return ptx.replace(body[0], body[0].replace("mul.f64", "add.f64")) if body else ptx

    return edit


def assert_torch_took_over(bench, outcome, reason, *overrides):
    finding, on_cpu = outcome.one("engine-fallback"), bench.train(*decay(bench), *overrides)
    assert reason in finding.message and finding.severity == "warning"
    assert (outcome.status, outcome.result.engine) == (0, "torch")
    assert outcome.result.loss == pytest.approx(on_cpu.result.loss, rel=1e-9)


@pytest.mark.parametrize(
    ("function", "optimizer", "reason"),
    [
        ("kernel0_forward", "adam", "its outputs differ from the CPU's"),
        ("kernel0_vjp", "adam", "its derivatives by the weights differ from the CPU's"),
        ("kernel0_vjp", "lm", "its derivatives by the weights differ from the CPU's"),
    ],
)
def test_a_kernel_that_differs_from_the_cpu_is_not_used(
    stand_in, bench, on_cuda, function, optimizer, reason
):
    stand_in.edit, overrides = miscompiled(function), (f"optimizer={optimizer}", "train.steps=2")
    assert_torch_took_over(bench, on_cuda(stand_in, *decay(bench), *overrides), reason, *overrides)


@pytest.mark.parametrize(
    ("call", "error", "reason"),
    [
        ("cuModuleLoadData", INVALID_IMAGE, "cuModuleLoadData with CUDA_ERROR_INVALID_IMAGE"),
        ("cuLaunchKernel", OUT_OF_MEMORY, "cuLaunchKernel with CUDA_ERROR_OUT_OF_MEMORY"),
        ("cuInit", DRIVER_MISMATCH, "cuInit with CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ("cuModuleLoadData", UNHEARD_OF, "987"),
    ],
)
def test_a_refusal_by_the_driver_is_named(stand_in, bench, on_cuda, call, error, reason):
    stand_in.refused[call] = error
    assert_torch_took_over(bench, on_cuda(stand_in, *decay(bench), *SHORT), reason, *SHORT)


def test_a_start_at_which_rounding_decides_an_event_excuses_no_wrong_kernel(stand_in, bench, on_cuda):
    stand_in.edit = miscompiled("kernel0_vjp")
    file = bench.equations(
        states={"y": None},
        parameters={"k": {"init": 0.7}},
        equations={"y": "-k*y*y"},
        events={"back": {"when": "y - 1", "direction": "down", "set": {"y": "y + 1"}}},
    )
    assert (
        "by the weights differ"
        in on_cuda(stand_in, file, "solver=rk4", *SHORT).one("engine-fallback").message
    )


def test_a_gpu_that_is_too_old_is_named(stand_in, bench, on_cuda):
    stand_in.capability = 61
    assert_torch_took_over(bench, on_cuda(stand_in, *decay(bench), *SHORT), "this GPU is sm_61", *SHORT)


def test_an_error_of_nvrtc_is_quoted(stand_in, bench, on_cuda, monkeypatch):
    monkeypatch.setattr(source, "rules_header", lambda: "#error not today")
    assert_torch_took_over(bench, on_cuda(stand_in, *decay(bench), *SHORT), "not today", *SHORT)


def test_without_nvrtc_auto_goes_on_and_native_is_refused(stand_in, bench, on_cuda, monkeypatch):
    def missing():
        raise ToolchainError("NVRTC cannot be loaded")

    monkeypatch.setattr(nvrtc, "installed", missing)
    assert_torch_took_over(bench, on_cuda(stand_in, *decay(bench), *SHORT), "NVRTC cannot be", *SHORT)
    refused = on_cuda(stand_in, *decay(bench), *SHORT, "engine=native")
    assert refused.status == 2 and "`cuda` extra" in refused.one("bad-config").fix
    assert "`cuda` extra" in bench.check(*decay(bench), "device=cuda").one("check-skipped").fix


@pytest.mark.exhaustive
def test_too_many_states_for_a_thread_are_named_and_the_advised_solver_fits(stand_in, bench, on_cuda):
    states = ["y", *(f"z{i}" for i in range(19))]
    file = bench.equations(
        states=dict.fromkeys(states, 1),
        parameters={"k": {"init": 0.7}},
        equations={name: f"-k*{name}" for name in states},
    )
    finding = on_cuda(stand_in, file, *SHORT).one("engine-fallback")
    assert "with 20 states and a method that may be stiff" in finding.message and "dopri5" in finding.fix
    assert on_cuda(stand_in, file, *SHORT, "solver=dopri5").result.engine == "native"


@pytest.mark.parametrize("wrong", [False, True])
def test_with_no_c_compiler_the_kernel_is_held_to_the_torch_engine(
    stand_in, bench, on_cuda, monkeypatch, wrong
):
    wanted = bench.train(*decay(bench), *SHORT).result.loss
    monkeypatch.setattr("node_cli.engines.native.engine.has_compiler", lambda: False)
    monkeypatch.setattr("node_cli.engines.native.engine.build_kernels", None)
    if wrong:
        stand_in.edit = miscompiled("kernel0_vjp")
    result = on_cuda(stand_in, *decay(bench), *SHORT).result
    assert result.engine == ("torch" if wrong else "native")
    assert result.loss == pytest.approx(wanted, rel=1e-9)
