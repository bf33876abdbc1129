"""check-skipped: a check that needs a private torch name which the installed version lacks."""

from typing import NamedTuple

from node_cli.diagnostic import Code, Diagnostic
from node_cli.torch_compat import MissingTorchName, require


class Check(NamedTuple):
    title: str
    needs: tuple[str, ...]  # Attributes of `torch_compat.internals`.


_TO_WATCH_OPERATIONS = (
    *("dispatch_mode", "schema_of", "disable_dispatch", "disable_torch_function"),
    *("graph_task_id", "current_node", "is_zero_tensor"),
)
DTYPES = Check("The check of the module's tensors and dtypes", (*_TO_WATCH_OPERATIONS, "function_mode_stack"))
LAUNCHES = Check("The count of kernel launches", ("dispatch_mode", "schema_of", "disable_torch_function"))
_TO_TRACE_DERIVATIVES = (
    "intercept_backward",
    "disable_functorch",
    "next_sequence_number",
    "sequence_number_of",
)
REPLAY = Check("The replay of the failing step", (*_TO_WATCH_OPERATIONS, *_TO_TRACE_DERIVATIVES))
_TO_REHEARSE = (
    *DTYPES.needs,
    *("intercept_backward", "intercept_restore_location", "torch_function_enabled", "parse_to"),
    *("custom_function_call", "compute_keyset"),
)


def rehearsal_of(device: str) -> Check:
    needs = (*_TO_REHEARSE, "kernel_table") if device == "mps" else _TO_REHEARSE
    return Check(f"The rehearsal of {device}", needs)


def why_skipped(check: Check) -> Diagnostic | None:
    """None if the check can run."""
    try:
        require(check.needs)
    except MissingTorchName as missing:
        fix = "Update node-train, or install an earlier PyTorch."
        return Diagnostic(Code.CHECK_SKIPPED, f"{check.title} was skipped: {missing}.", fix, "warning")
    return None
