"""The solver core needs nothing but its platform header, and compiles as C99 and as C++."""

import re
import shutil
import subprocess

import pytest

from node_cli.compiler.toolchain import HEADERS
from node_cli.runtime import CORE, PLATFORM, rules_header

INCLUDES = [f"-I{folder}" for folder in (HEADERS, CORE, PLATFORM)]
ENTRY = """
#include "batch.h"

void run(Workspace *w, const Job *job, const Call *call, Tape *tape, Arena *arena, real *tangents) {
    lay_out_workspace(w, arena);
    w->trajectory = trajectory_at(job, call, first_of_chunk(call, 1), 0);
    begin_work(w, call, tape, tangents), continue_work(w, job, call, 0, tape, tangents);
}
"""


@pytest.mark.parametrize("compiler", ["gcc -x c -std=c99 -pedantic", "g++ -x c++ -std=c++17 -pedantic"])
def test_the_core_is_c99_and_cpp_and_calls_only_mathematics_and_copies(compiler, tmp_path):
    if not (shutil.which(compiler.split()[0]) and shutil.which("nm")):
        pytest.skip("the compiler or nm is not installed")
    platform = """
        #include <stdbool.h>
        #define restrict __restrict__
        #define RED_ZONE 0
        #define POISON(zone) (void)0
        #include "scalar.h"
        #include "workspace.h"
        static inline bool grow(Tape *t, size_t n) { return t->capacity > n; }
        static inline bool is_interrupted(Workspace *w) { return *w->interrupt; }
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
