"""The rehearsal's dispatch mode: checks each ATen operation, forward and backward, and tags its results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from node_cli.checks.rehearsal.backward import in_backward
from node_cli.checks.rehearsal.device_mismatch import DeviceMismatch
from node_cli.checks.rehearsal.diagnostic_log import DiagnosticLog
from node_cli.checks.rehearsal.host_sync import HostSync
from node_cli.checks.rehearsal.mps_support import missing_on_mps
from node_cli.checks.rehearsal.operations import Operation, describe
from node_cli.checks.rehearsal.tags import (
    ANYWHERE,
    Tag,
    new_origin,
    origin_of,
    plain_storage,
    tag_of,
    tensors_in,
)
from node_cli.checks.rehearsal.unsupported_dtype import DOUBLES, UnsupportedDtype
from node_cli.torch_compat import DispatchMode, internals


class OperationMode(DispatchMode):
    def __init__(
        self, log: DiagnosticLog, devices: DeviceMismatch, dtypes: UnsupportedDtype, syncs: HostSync
    ) -> None:
        super().__init__()
        self._log, self._devices, self._dtypes, self._syncs = log, devices, dtypes, syncs
        self._device = log.device
        self._missing = missing_on_mps() if log.device == "mps" else frozenset()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operation = describe(func)
        kwargs = kwargs or {}
        with internals.disable_torch_function():
            if operation.is_view or (self._log.placing and not operation.may_sync):
                return operation.run(*args, **kwargs)
            operands = tensors_in((*args, *kwargs.values()) if kwargs else args)
            device, dtype, mixed, all_there = self._device, None, False, bool(operands)
            for operand in operands:
                if getattr(plain_storage(operand), "rehearsal_tag", None) != device:
                    all_there = False
                if operand.dtype is not dtype:
                    dtype, mixed = operand.dtype, dtype is not None
            tag = device if all_there else self._place(operation, operands, args, kwargs)
            if tag == device and (kwargs or operation.may_sync or self._missing):
                self._check_on_device(operation, args, kwargs)
            result = (
                self._run_mixed(operation, operands, args, kwargs)
                if mixed
                else operation.run(*args, **kwargs)
            )
            self._tag_results(operation, operands, result, tag)
            return result

    def _place(
        self, operation: Operation, operands: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Tag:
        """The tag of the result of an operation with no operands, or with some off the device."""
        log = self._log
        if not operands or operation.makes_fresh:
            # Torch's C++ makes tensors on an operand's real device, the CPU, so the intended one is unknown.
            if log.inside_torch_call() or (in_backward() and not operation.makes_fresh):
                log.unplaced = True
                return ANYWHERE
            return new_origin()
        tags = [getattr(plain_storage(operand), "rehearsal_tag", None) for operand in operands]
        on_cpu = [x for x, tag in zip(operands, tags, strict=True) if tag not in (self._device, ANYWHERE)]
        if self._device in tags:
            if on_cpu:
                self._devices.check(operation, args, kwargs)
            if operation.aten_name == "copy_" and on_cpu and on_cpu[0] is args[0]:
                self._syncs.sync("copy_", args[1])
            elif operation.aten_name == "copy_" and on_cpu and on_cpu[0].dim() and not any(args[2:]):
                self._syncs.upload("copy_", args[1])
            return self._device
        deciding = [tensor for tensor in on_cpu if tensor.dim()] or ([] if ANYWHERE in tags else on_cpu)
        return origin_of(deciding[0]) if deciding else ANYWHERE

    def _check_on_device(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if operation.may_sync:
            self._syncs.check(operation, args, kwargs)
        if operation.aten_name in self._missing and not self._log.falls_back:
            self._dtypes.missing_on_mps(operation.name)
        if kwargs.get("generator") is not None:
            self._devices.cpu_generator(operation.name)

    def _run_mixed(
        self, operation: Operation, operands: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if len({tensor.dtype for tensor in operands if tensor.is_floating_point()}) < 2:
            return operation.run(*args, **kwargs)
        try:
            result = operation.run(*args, **kwargs)
        except RuntimeError as refusal:
            try:
                return self._dtypes.run_in_one_dtype(operation, args, kwargs)
            except RuntimeError:
                raise refusal from None
        self._dtypes.mixed(operation, operands)
        return result

    def _tag_results(self, operation: Operation, operands: list[Tensor], result: Any, tag: Tag) -> None:
        results = (result,) if isinstance(result, torch.Tensor) else tensors_in((result,))
        for tensor in results:
            if tensor.dtype in DOUBLES and tag == "mps":
                self._dtypes.double_on_mps(operation.name, operands)
            # An in-place operation does not move its target.
            if not operation.writes_first or tag_of(tensor) == ANYWHERE:
                plain_storage(tensor).rehearsal_tag = tag
        if operation.aten_name == "_to_copy" and operands:
            # It has no operand if a derivative casts a number.
            self._dtypes.note_cast(operands[0], result)
        if self._dtypes.spreading:
            self._dtypes.spread(operands, results)
