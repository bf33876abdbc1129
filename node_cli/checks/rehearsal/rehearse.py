"""Run torch code on the CPU under the rules of another device, and collect all that would go wrong there."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor

from node_cli.checks.rehearsal.device_mismatch import DeviceMismatch
from node_cli.checks.rehearsal.diagnostic_log import DiagnosticLog
from node_cli.checks.rehearsal.host_sync import HostSync
from node_cli.checks.rehearsal.operation_mode import OperationMode
from node_cli.checks.rehearsal.python_mode import PythonMode
from node_cli.checks.rehearsal.tags import ANYWHERE, new_origin
from node_cli.checks.rehearsal.unsupported_dtype import UnsupportedDtype
from node_cli.diagnostic import Diagnostic, bad_config, suggest
from node_cli.ode import site
from node_cli.torch_compat import internals, replacing

DEVICES = ("cpu", "cuda", "mps")


class Rehearsal:
    """A context in which `device` seems to exist, on the thread that enters it.

    It may be entered repeatedly or nested: findings accumulate, and tensors keep their tags. Import the
    user's file inside it, so that the lines that make its global tensors are recorded.
    """

    def __init__(self, device: str) -> None:
        if device not in DEVICES:
            raise bad_config("device", f"'{device}' cannot be rehearsed.", suggest(device, DEVICES))
        self._log = log = DiagnosticLog(device)
        self._devices = DeviceMismatch(log)
        self._dtypes, self._syncs = UnsupportedDtype(log), HostSync(log)
        rules = (log, self._devices, self._dtypes, self._syncs)
        self._python_mode = log.python_mode = PythonMode(*rules)
        self._operation_mode = OperationMode(*rules)
        self._entries: list[ExitStack] = []
        self._saved_from_device = False

    @property
    def findings(self) -> list[Diagnostic]:
        return list(self._log.findings)

    @property
    def host_syncs(self) -> int:
        """How often code outside the model's functions has waited for the device."""
        return self._syncs.outside_models

    @property
    def blocking_uploads(self) -> int:
        """How often it has copied to the device and waited for that. These are not among `host_syncs`."""
        return self._syncs.uploads

    def device_of(self, tensor: Tensor) -> torch.device:
        """The device that the tensor would be on. It also works outside the context."""
        return self._python_mode.device if self._log.on_device(tensor) else tensor.device

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if not self._entries:
                stack.enter_context(internals.intercept_backward(self._run_backward))
                stack.enter_context(replacing(torch.serialization, "location_tag", self._location_tag))
                stack.enter_context(internals.intercept_restore_location(self._restorer))
                stack.enter_context(self._python_mode)
                stack.enter_context(self._operation_mode)
                site.observers.append(self._finish_call)
                stack.callback(site.observers.remove, self._finish_call)
            self._entries.append(stack.pop_all())
        return self

    def __exit__(self, *exception: object) -> None:
        self._entries.pop().close()

    def _finish_call(self, call: site.Call) -> None:
        self._syncs.finish_call(call)
        self._dtypes.finish_call(call)

    def _run_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Check the gradients passed in, and reactivate PythonMode for the backward pass.

        Torch deactivates it while it handles `backward()`, but an adjoint solve runs model code there.
        """
        for output, gradient in zip(args[0], args[1], strict=False):
            self._devices.gradient(output, gradient)
        if not self._log.inside_torch_call():
            return run(*args, **kwargs)
        with self._python_mode:
            return run(*args, **kwargs)

    def _location_tag(self, original: Callable[[Any], str], storage: Any) -> str:
        """Note that a device tensor was saved.

        The file still says "cpu", so that it loads on this machine.
        """
        self._saved_from_device |= getattr(storage, "rehearsal_tag", None) == self._log.device
        return original(storage)

    def _restorer(self, original: Callable[[Any], Any], map_location: Any) -> Callable[[Any, str], Any]:
        if callable(map_location):
            restore: Callable[[Any, str], Any] = original(map_location)
            return restore

        def tag_storage(storage: Any, saved_on: str) -> Any:
            mapped = map_location.get(saved_on) if isinstance(map_location, dict) else map_location
            if self._python_mode.wants_device(mapped or saved_on, "load"):
                storage.rehearsal_tag = self._log.device
            elif mapped is None and self._saved_from_device:
                storage.rehearsal_tag = ANYWHERE  # The file's "cpu" may stand for the device.
            else:
                storage.rehearsal_tag = new_origin()
            return storage

        return tag_storage
