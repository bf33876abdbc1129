"""The solver core needs nothing but its platform header, and compiles as C99, as C++ and under NVRTC."""

import re
import shutil
import subprocess

import pytest

from node_cli.compiler.plan import Plan
from node_cli.compiler.render import render
from node_cli.compiler.toolchain import HEADERS
from node_cli.runtime import CORE, PLATFORM, rules_header
from tests.engines.test_agreement import everything
from tests.runtime import nvrtc

INCLUDES = [f"-I{folder}" for folder in (HEADERS, CORE, PLATFORM)]
ENTRY = """
#include "sensitivity.h"

ENTRY_POINT void run(Workspace *w, Tape *tape, Arena *arena, real *gradient, real *tangents, int mode) {
    lay_out_workspace(w, arena, 64);
    if (mode == 0) solve_trajectory(w);
    if (mode == 1) record_trajectory(w, tape, true), trajectory_vjp(w, tape, gradient);
    if (mode == 2) trajectory_jacobian(w, tangents);
}
"""
HOOKS = {
    "forward": ("const real *const *in, real *out, real *saved", "in, out, saved"),
    "vjp": (
        "const real *saved, const real *cotangent, real *const *in, real *weights",
        "saved, cotangent, in, weights",
    ),
}


def model_without_function_pointers():
    """A model's kernels, and the platform's hooks as switches over them."""
    rig = everything()
    rig.solver("native")
    kernels = [
        render(Plan(kernel.trace), f"kernel{i}")
        for i, kernel in enumerate(rig.engines["native"].kernels.values())
    ]
    bodies = "".join(re.sub(r"const Kernel .*", "", text) for text in kernels).replace(
        "static void", "static __noinline__ void"
    )

    def cases(condition, call):
        return "".join(f"if ({condition}) {call};".format(i=i) for i in range(len(kernels)))

    hooks = [
        f"static inline void function_{name}(Workspace *w, count_t f, {parameters})"
        f"{{ {cases('f == {i}', f'kernel{{i}}_{name}(&w->functions[f].context, {arguments})')} }}"
        for name, (parameters, arguments) in HOOKS.items()
    ]
    flush = cases("true", "kernel{i}_flush(&w->functions[{i}].context, w->grad_weights)")
    function = "struct Function { Context context; };"
    return "\n".join(
        [bodies, function, *hooks, f"static inline void flush_gradient(Workspace *w) {{ {flush} }}"]
    )


@pytest.mark.skipif(nvrtc.library() is None, reason="NVRTC is not installed")
@pytest.mark.parametrize(
    ("bits", "architecture"), [(64, 75), pytest.param(32, 120, marks=pytest.mark.exhaustive)]
)
def test_nvrtc_compiles_the_core_with_a_model_that_has_every_event(bits, architecture):
    head = '#define ENTRY_POINT extern "C" __global__\n#include "cuda.h"\n'
    options = [f"-arch=compute_{architecture}", "-default-device", f"-DREAL_BITS={bits}", *INCLUDES]
    options += ["-diag-suppress=177"]  # Nothing here calls a kernel's `prepare`.
    ptx, log = nvrtc.compile_to_ptx(
        rules_header() + head + model_without_function_pointers() + ENTRY, options
    )
    assert (".entry run" in ptx, log) == (True, "")
    assert not re.search(r"\.extern \.func|callprototype", ptx)  # The heap, or a call through a pointer.


@pytest.mark.parametrize("compiler", ["gcc -x c -std=c99 -pedantic", "g++ -x c++ -std=c++17 -pedantic"])
def test_the_core_is_c99_and_cpp_and_calls_only_mathematics_and_copies(compiler, tmp_path):
    if not (shutil.which(compiler.split()[0]) and shutil.which("nm")):
        pytest.skip("the compiler or nm is not installed")
    platform = """
        #include <stdbool.h>
        #define restrict __restrict__
        #define RED_ZONE 0
        #define POISON(zone) (void)0
        #define ENTRY_POINT
        #include "scalar.h"
        #include "workspace.h"
        static inline bool grow(Tape *t, size_t n) { return t->capacity > n; }
        static inline void flush_gradient(Workspace *w) { (void)w; }
        static inline void function_forward(Workspace *w, count_t f, const real *const *in, real *out,
                                            real *saved) {
            out[f] = saved[w->stride] = in[3][0];
        }
        static inline void function_vjp(Workspace *w, count_t f, const real *saved, const real *cotangent,
                                        real *const *in, real *weights) {
            in[3][f] += weights[w->stride] * *saved * *cotangent;
        }
    """
    (tmp_path / "code.c").write_text(rules_header() + platform + ENTRY)
    flags = ["-Wall", "-Wextra", "-Werror", "-DREAL_BITS=64", "-fno-stack-protector", "-c", "code.c"]
    done = subprocess.run(
        [*compiler.split(), *INCLUDES, *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    called = subprocess.check_output(["nm", "-uj", "code.o"], cwd=tmp_path, text=True).split()
    assert {name.lstrip("_") for name in called} <= {"memcpy", "memset", "pow", "sqrt", "ceil", "floor"}


@pytest.mark.parametrize(
    ("part", "strangers"),
    [
        ("controller", "Workspace|Tableau|LinearSolver"),
        ("linear_solver", "Workspace|Tableau|Control"),
        ("stepper", r"Control|control\b"),
    ],
)
def test_the_stepper_the_controller_and_the_linear_solver_do_not_know_each_other(part, strangers):
    code = re.sub(r"/\*.*?\*/", "", (CORE / f"{part}.h").read_text(), flags=re.DOTALL)
    assert not re.findall(strangers, code)
