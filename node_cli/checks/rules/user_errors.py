"""An exception as a short finding at the user's innermost line, without our frames or the libraries'."""

from __future__ import annotations

import re
import traceback
from dataclasses import replace

from node_cli.checks.stack import Owner, owner
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, write_failure
from node_cli.models.instantiation import CallFailedError
from node_cli.ode.site import Call
from node_cli.tensors import is_out_of_memory
from node_cli.torch_compat import BACKWARD_ENTRY

_LONGEST = 300
_BUFFER = "register constants with self.register_buffer, and make zeros or ones with"
# Torch has no exception types for these errors, so they are recognised by their text.
_KNOWN = (
    (
        r"same device|found at least two devices|but expected (it|them) to be on"
        r"|expected on (cpu|cuda|mps|gpu)"
        r"|can't convert \S+ device type tensor to numpy|indices should be either on cpu"
        r"|Placeholder storage has not been allocated|device type for generator|is not on the expected device"
        r"|(Torch not compiled|not linked) with (CUDA|support for)|from the '(MPS|CUDA)' backend"
        r"|Found no NVIDIA driver|No CUDA GPUs are available",
        Code.DEVICE_MISMATCH,
        f"Keep every tensor on the state's device: {_BUFFER} device=y.device.",
    ),
    (
        r"not currently implemented for the MPS device",
        Code.UNSUPPORTED_DTYPE,
        "Compute it once in __init__ if it is constant, or run with device=cpu.",
    ),
    (
        r"MPS framework doesn't support float64|same dtype|expected scalar type|dtypes match"
        r"|Found dtype \w+ but expected|expected dtype|not implemented for '\w+'",
        Code.UNSUPPORTED_DTYPE,
        f"Keep every tensor in the state's dtype: {_BUFFER} dtype=y.dtype.",
    ),
)


def explain(exception: BaseException) -> Diagnostic:
    if isinstance(exception, DiagnosticError):
        return exception.diagnostic
    if full := next(filter(is_out_of_memory, _chain(exception)), None):
        fix = "Use a smaller train.batch_size, sensitivity=checkpoint, optimizer=adam or device=cpu."
        return Diagnostic(Code.OUT_OF_MEMORY, f"The GPU ran out of memory. {_summary(full)}", fix)
    for cause in _chain(exception):
        if finding := write_failure(cause) or _in_users_code(cause):
            return finding
    if isinstance(exception, CallFailedError) and exception.__cause__:
        message = f"{exception.target} raised {_summary(exception.__cause__)}"
        return Diagnostic(Code.BAD_CONFIG, message, "Check the arguments beside it.", key=exception.key)
    ours = _innermost(exception, Owner.OURS)
    fix = "This is a fault in node-train: please report it, with the traceback from the log."
    finding = Diagnostic(Code.INTERNAL_ERROR, _summary(exception), fix)
    return replace(finding, file=ours.filename, line=ours.lineno) if ours else finding


def _chain(exception: BaseException) -> list[BaseException]:
    """The exception and its causes: Hydra wraps what a constructor or an import raises."""
    chain = [exception]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    return chain


def _in_users_code(exception: BaseException) -> Diagnostic | None:
    if isinstance(exception, DiagnosticError):
        return exception.diagnostic
    if isinstance(exception, SyntaxError) and exception.filename and owner(exception.filename) is Owner.USER:
        message, fix = f"{type(exception).__name__}: {exception.msg}", "Correct the Python on this line."
        return Diagnostic(Code.USER_EXCEPTION, message, fix, file=exception.filename, line=exception.lineno)
    frame = _innermost(exception, Owner.USER)
    if frame is None:
        return None
    code, fix = Code.USER_EXCEPTION, f"Correct this line of {frame.name}. The whole traceback is in the log."
    if isinstance(exception, (RuntimeError, TypeError, AssertionError)):
        matches = (known[1:] for known in _KNOWN if re.search(known[0], str(exception), re.IGNORECASE))
        code, fix = next(matches, (code, fix))
    finding = Diagnostic(code, _summary(exception), fix, file=frame.filename, line=frame.lineno)
    return _with_circumstances(finding, exception)


def _with_circumstances(finding: Diagnostic, exception: BaseException) -> Diagnostic:
    """Add the phase, the time and the trajectory, read from the traceback's frames."""
    frames = [frame for frame, _ in traceback.walk_tb(exception.__traceback__)]
    if any(frame.f_code.co_name == BACKWARD_ENTRY for frame in frames):
        finding = replace(finding, phase="backward")
    ours = (frame for frame in frames if owner(frame.f_code.co_filename) is Owner.OURS)
    calls = [value for frame in ours for value in frame.f_locals.values() if isinstance(value, Call)]
    if not calls or not calls[-1].t.size:
        return finding
    t, names = calls[-1].t, calls[-1].trajectories
    return replace(
        finding,
        phase=finding.phase or "forward",
        t=float(t.flat[0]) if t.min() == t.max() else None,
        trajectory=str(names[0]) if len(set(names)) == 1 else None,
    )


def _innermost(exception: BaseException, whose: Owner) -> traceback.FrameSummary | None:
    frames = list(traceback.extract_tb(exception.__traceback__))
    owners = [owner(frame.filename) for frame in frames]
    if whose is Owner.USER and Owner.OURS in owners:
        # Frames outside our outermost belong to the script that called node-train.
        frames = frames[owners.index(Owner.OURS) :]
    return next((frame for frame in reversed(frames) if owner(frame.filename) is whose), None)


def _summary(exception: BaseException) -> str:
    text = " ".join(str(exception).strip().partition("\n\n")[0].split())
    if len(text) > _LONGEST:
        text = text[: _LONGEST - 3] + "..."
    return f"{type(exception).__name__}: {text}" if text else type(exception).__name__
