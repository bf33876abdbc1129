"""The operations that the installed PyTorch has no MPS kernel for, read from its own table of kernels."""

from __future__ import annotations

import re
from functools import cache

import torch

from node_cli.torch_compat import internals

# Missing from the table but usable on MPS: composite operations choose these only for CPU tensors, or
# (renorm) MPS falls back to the CPU for them.
# The table lists no kernel for lu_solve, yet PyTorch's own tests run it on MPS.
_NEVER_REACH_MPS = re.compile(
    r"for_cpu|mkldnn|slow_conv|_fused_sdp_choice|_native_multi_head|_transformer_encoder|_addmm_activation"
    r"|embedding_renorm|narrow_copy|linalg_lu_solve"
)


# Before 2.14, MPS hands these to the CPU, and others that need an SVD, such as svdvals and cond, raise.
FALL_BACK = (
    torch.linalg.svd,
    torch.svd,
    torch.Tensor.svd,
    torch.linalg.pinv,
    torch.pinverse,
    torch.Tensor.pinverse,
)


@cache
def missing_on_mps() -> frozenset[str]:
    table = internals.kernel_table.read_text("utf-8")
    backends: dict[str, set[str]] = {}  # By overload, such as add.out.
    delegates = {}
    # Three patterns are much quicker than a YAML parser over a file of this size.
    for entry in table.split("\n- func: ")[1:]:
        overload = entry.partition("(")[0]
        keys = ",".join(re.findall(r"^    ([A-Z][\w, ]*):", entry, re.MULTILINE))
        backends[overload] = {key.strip() for key in keys.split(",")}
        if delegate := re.search(r"^  structured_delegate: ([\w.]+)", entry, re.MULTILINE):
            delegates[overload] = delegate[1]
    for overload, target in delegates.items():
        backends[overload] |= backends[target]
    present = {overload.partition(".")[0] for overload, keys in backends.items() if "MPS" in keys}
    absent = {overload.partition(".")[0] for overload, keys in backends.items() if _needs_a_kernel(keys)}
    return frozenset(name for name in absent - present if not _NEVER_REACH_MPS.search(name))


def _needs_a_kernel(backends: set[str]) -> bool:
    return "CPU" in backends and not any(key.startswith("Composite") for key in backends)
