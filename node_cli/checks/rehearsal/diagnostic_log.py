"""The findings of one rehearsal, without repeats, and the state that its two torch modes share."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from torch import Tensor
from torch.overrides import TorchFunctionMode

from node_cli.checks.rehearsal.backward import current_phase, in_backward
from node_cli.checks.rehearsal.tags import ANYWHERE, Origin, tag_of
from node_cli.checks.stack import Place
from node_cli.checks.tensor_names import Held, assignment_of
from node_cli.diagnostic import Diagnostic
from node_cli.ode.site import current_call
from node_cli.torch_compat import internals


class DiagnosticLog:
    def __init__(self, device: str) -> None:
        self.device = device
        self.findings: list[Diagnostic] = []
        self.python_mode: TorchFunctionMode | None = None
        # While set, PythonMode tags the running call's result, so OperationMode does not.
        self.placing = False
        self.unplaced = False  # The running call made a tensor that is tagged ANYWHERE.
        self.falls_back = False  # The running call is one that MPS hands to the CPU.
        # Stored on tensors that were reported. A reference to the log would keep it alive.
        self.token = object()
        self._seen: set[Hashable] = set()

    def on_device(self, tensor: Tensor) -> bool:
        return self.device != "cpu" and tag_of(tensor) in (self.device, ANYWHERE)

    def inside_torch_call(self) -> bool:
        """Whether PythonMode is handling a call: torch takes a function mode off the stack meanwhile."""
        return self.python_mode not in internals.function_mode_stack()

    def inside_derivative(self) -> bool:
        """Whether one of torch's built-in backward formulas is running, rather than a Python `backward`."""
        return in_backward() and not self.inside_torch_call()

    def is_new(self, *identity: Hashable) -> bool:
        known = identity in self._seen
        self._seen.add(identity)
        return not known

    def add(self, finding: Diagnostic, place: Place) -> None:
        call = current_call()
        t = float(call.t.flat[0]) if call is not None and call.t.size else finding.t
        file, line, key = place
        self.findings.append(replace(finding, file=file, line=line, key=key, phase=current_phase(), t=t))


def creation_of(tensor: Tensor, held: Held | None) -> str | None:
    tag = tag_of(tensor)
    place = (tag.place if isinstance(tag, Origin) else None) or (assignment_of(held) if held else None)
    return str(place) if place else None
