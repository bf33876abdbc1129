import torch

from node_cli.compiler.kernel import build_kernels
from node_cli.compiler.trace import Function, trace
from node_cli.compiler.verify import verify


def function_of(call, width, weights=(), dtype=torch.float64):
    rows = torch.randn(4, width, generator=torch.Generator().manual_seed(1), dtype=dtype)
    return Function(call, [torch.tensor(0.3, dtype=dtype), rows], [True, True], list(weights))


def compile_checked(function):
    (kernel,) = build_kernels([trace(function)])
    verify(function, kernel)
    return kernel


def assert_matches_autograd(function, kernel, tolerance=1e-11, label=""):
    """On a fresh row, against autograd, and apart from the compiler's own verification."""
    generator = torch.Generator().manual_seed(2)
    like = function.examples[1]
    t = torch.tensor(0.7, dtype=like.dtype, requires_grad=True)
    y = torch.randn(1, like.shape[1], generator=generator, dtype=like.dtype, requires_grad=True)
    wanted = function.call(t, y)
    seed = torch.randn(wanted.shape[1], generator=generator, dtype=like.dtype)
    leaves = [t, y, *function.weights]
    total = (wanted * seed).sum() + sum(0 * leaf.sum() for leaf in leaves)
    expected = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(total, leaves)])
    weights = torch.cat([like.new_zeros(0), *(w.detach().flatten() for w in function.weights)])
    value, gradients = kernel.evaluate(weights, [t, y], seed)
    found = torch.cat([gradient.flatten() for gradient in gradients])
    for ours, theirs in ((value, wanted.detach()[0]), (found, expected)):
        scale = 1 + float(theirs.abs().max())
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=tolerance * scale, msg=lambda text: f"{label}: {text}"
        )


def assert_lanes_match_autograd(function, kernel, tolerance=1e-11, label=""):
    like, generator = function.examples[1], torch.Generator().manual_seed(3)
    t = torch.tensor(0.7, dtype=like.dtype)
    y = torch.randn(kernel.lanes, like.shape[1], generator=generator, dtype=like.dtype, requires_grad=True)
    wanted = function.call(t, y)
    seed = torch.randn(wanted.shape, generator=generator, dtype=like.dtype)
    leaves = [y, *function.weights]
    expected = torch.autograd.grad((wanted * seed).sum() + sum(0 * leaf.sum() for leaf in leaves), leaves)
    weights = torch.cat([like.new_zeros(0), *(w.detach().flatten() for w in function.weights)])
    value, (_, by_y, grad_weights) = kernel.evaluate(weights, [t, y.T], seed.T.contiguous())
    found = torch.cat([value.view(-1, kernel.lanes).T.flatten(), by_y.T.flatten(), grad_weights])
    theirs = torch.cat([part.detach().flatten() for part in (wanted, *expected)])
    limit = tolerance * (1 + float(theirs.abs().max()))
    torch.testing.assert_close(found, theirs, rtol=0, atol=limit, msg=lambda text: f"{label}: {text}")
