"""The C under other compilers, instruction sets and sanitizers. A test skips where its tool is absent."""

import os
import platform
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from node_cli.compiler.lanes import render_lanes
from node_cli.compiler.plan import Plan, Target
from node_cli.compiler.render import render
from node_cli.compiler.toolchain import HEADERS
from node_cli.compiler.trace import trace
from node_cli.engines.native.abi import INCLUDES, driver_source
from tests.compiler import test_grids, test_lanes, test_operations, test_vector_math
from tests.compiler.harness import function_of
from tests.engines.rig import assert_close
from tests.engines.test_agreement import everything

ROOT = Path(__file__).parents[2]
slow = pytest.mark.exhaustive


def require(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


@cache
def model_source():
    rig = everything()
    rig.solver("native")
    kernels = enumerate(rig.engines["native"].kernels.values())
    body = "".join(render(Plan(kernel.trace), f"kernel{i}").text for i, kernel in kernels)
    field = rig.engines["native"].kernels[rig.model.system.field]
    loops = Plan(trace(test_grids.case("conv2d zeros", 18)), target=Target(threads=True))
    headers = "".join(f'#include "{name}.h"\n' for name in ("lanes", "loops", "vector_math"))
    return headers + body + render_lanes(field.trace, "in_lanes").text + render(loops, "with_loops").text


@pytest.mark.parametrize("bits", [64, 32])
@pytest.mark.parametrize(
    "command",
    [
        "gcc -fsyntax-only",
        "clang -fsyntax-only",
        "aarch64-linux-gnu-gcc -fsyntax-only",
        # Some warnings need the optimiser.
        *(pytest.param(f"{cc} -c -O2 -march=native", marks=slow) for cc in ("gcc", "clang")),
        pytest.param("aarch64-linux-gnu-gcc -c -O2", marks=slow),
    ],
)
def test_the_c_builds_without_warnings(command, bits, tmp_path):
    require(command.split()[0])
    flags = [
        "-std=gnu11",
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-DREAL_BITS={bits}",
        *(f"-I{folder}" for folder in (HEADERS, *INCLUDES)),
    ]
    for source in (driver_source(), model_source()):
        (tmp_path / "code.c").write_text(source)
        done = subprocess.run(
            [*command.split(), *flags, "code.c"], cwd=tmp_path, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
@pytest.mark.parametrize("level", ["x86-64", pytest.param("x86-64-v3", marks=slow)])
@pytest.mark.exhaustive
def test_kernels_are_right_with_narrower_vectors(level, monkeypatch):
    require("gcc")
    if level == "x86-64-v3" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this processor has no AVX2")
    monkeypatch.setenv("CC", f"gcc -march={level}")
    for dtype, tolerance in ((torch.float64, 1e-12), (torch.float32, 1e-5)):
        test_vector_math.test_vector_functions_are_within_four_ulps(dtype)
        test_operations.test_networks_of_any_shape_match_autograd((2, 50, 2), dtype, tolerance)
        test_lanes.test_a_network_of_odd_widths_matches_autograd_in_each_lane(dtype, tolerance)
    test_grids.test_it_matches_autograd_at_other_sizes("conv2d reflect", 18, torch.float64, 1e-11)


def check_apart(bits, **variables):
    command = [sys.executable, "-m", "tests.engines.foreign_check", *bits]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@slow
@pytest.mark.parametrize("command", ["clang", "gcc -march=x86-64"])
def test_the_engine_is_right_under_another_compiler(command):
    require(command.split()[0])
    if "x86" in command and platform.machine() != "x86_64":
        pytest.skip("that is an x86 instruction set")
    check_apart(["64", "32"], CC=command)


@slow
@pytest.mark.sanitizers
def test_the_sanitizers_find_nothing():
    require("gcc")
    library = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if sys.platform != "linux" or not Path(library).is_absolute():
        pytest.skip("gcc has no AddressSanitizer to preload here")
    compiler = "gcc -fsanitize=address,undefined -fno-sanitize-recover=all"
    preload = (
        f"{library} libstdc++.so.6"  # Torch throws exceptions, which the sanitizer must be able to follow.
    )
    check_apart(["64", "32"], CC=compiler, LD_PRELOAD=preload, ASAN_OPTIONS="detect_leaks=0")


ARM_MAIN = """
#include <stdio.h>
static real weights[4096], fixed[16], prepared[65536], scratch[65536], queue[65536], frame[65536];
static real t, y[64], seed[64], out[64], by_t, by_y[64], gradient[4096];
int main(void) {
    Context context = {weights, fixed, prepared, scratch, queue, 0, NULL, NULL};
    const size_t size = sizeof(real);
    if (!(fread(&t, size, 1, stdin) && fread(y, size, WIDTH, stdin) && fread(seed, size, WIDTH, stdin)))
        return 1;
    const size_t count = fread(weights, size, 4096, stdin);
    kernel.prepare(&context);
    kernel.forward(&context, (const real *[]){&t, y}, out, frame);
    kernel.vjp(&context, frame, seed, (real *[]){&by_t, by_y}, gradient);
    kernel.flush(&context, gradient);
    fwrite(out, size, WIDTH, stdout), fwrite(by_y, size, WIDTH, stdout);
    fwrite(gradient, size, count, stdout);
}
"""


@slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_a_kernel_matches_autograd_on_an_emulated_arm(dtype, tolerance, tmp_path):
    require("aarch64-linux-gnu-gcc")
    require("qemu-aarch64")
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(7, 19), nn.Tanh(), nn.Linear(19, 33), nn.GELU(), nn.Linear(33, 7)).to(
        dtype
    )
    function = function_of(
        lambda t, y: (network(y.sin() * t).exp() + 1).log(), 7, network.parameters(), dtype
    )
    source = (
        '#include "linear.h"\n#include "vector_math.h"\n'
        + render(Plan(trace(function)), "kernel").text
        + ARM_MAIN
    )
    (tmp_path / "code.c").write_text(source)
    flags = ["-O2", "-static", f"-DREAL_BITS={8 * dtype.itemsize}", "-DWIDTH=7", f"-I{HEADERS}"]
    subprocess.run(["aarch64-linux-gnu-gcc", *flags, "code.c", "-lm"], cwd=tmp_path, check=True)
    t, y, seed = (
        function.examples[0],
        function.examples[1][:1].clone().requires_grad_(),
        function.examples[1][1],
    )
    given = torch.cat([part.detach().flatten() for part in (t, y, seed, *function.weights)]).numpy()
    found = subprocess.check_output(["qemu-aarch64", "a.out"], input=given.tobytes(), cwd=tmp_path)
    output = function.call(t, y)
    wanted = [output.detach(), *torch.autograd.grad((output * seed).sum(), [y, *function.weights])]
    assert_close(np.frombuffer(found, given.dtype), torch.cat([part.flatten() for part in wanted]), tolerance)
