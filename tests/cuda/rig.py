"""One problem on the CPU and on the GPU, from the same traces, with no self-check in between."""

from dataclasses import replace

import numpy as np

from node_cli.engines.native.cuda.kernels import CudaKernels
from tests.engines.rig import assert_close


class Pair:
    def __init__(self, rig, **method):
        self.rig, self.kernels, self.cpu = rig, CudaKernels(), rig.solver("native", **method)
        self.problem = replace(rig.problem, table=rig.problem.table.cuda(), args=rig.problem.args.cuda())
        self.traces = rig.engines["native"].traces(rig.problem)
        self.gpu = self.kernels.unchecked(self.traces, self.problem, self.cpu.method)
        self.source = self.kernels.source(self.traces, self.problem, self.cpu.method)
        self.values = rig.weights.cuda(), rig.parameters.cuda()

    def on_gpu(self, call, *arguments):
        """The solution of the solver's method of that name."""
        moved = (each.cuda() if hasattr(each, "cuda") else each for each in arguments)
        return getattr(self.gpu, call)(*self.values, *moved)

    def on_cpu(self, call, *arguments):
        return getattr(self.cpu, call)(self.rig.weights, self.rig.parameters, *arguments)

    def assert_agree(self, call, *arguments, tolerance=1e-9):
        found, wanted = self.on_gpu(call, *arguments), self.on_cpu(call, *arguments)
        assert not wanted.failed
        assert (found.counts.tolist(), found.stiff_steps) == (wanted.counts.tolist(), wanted.stiff_steps)
        for ours, theirs in zip(numbers(found), numbers(wanted), strict=True):
            assert_close(ours, theirs, tolerance)
        return found


def numbers(solution):
    tensors = (solution.outputs, solution.grad_weights, solution.grad_parameters)
    return [solution.end, *(each.cpu().numpy() for each in tensors if each is not None and each.numel())]


def assert_same_bits(found, wanted):
    assert found.counts.tolist() == wanted.counts.tolist()
    for ours, theirs in zip(numbers(found), numbers(wanted), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def decay(bench):
    """A job's arguments. Its kernels are quick to compile, and tests that use it share them."""
    model = {"states": {"y": 1}, "parameters": {"k": {"init": 0.7}}, "equations": {"y": "-k*y*y"}}
    return bench.equations(**model), "solver=rk4"
