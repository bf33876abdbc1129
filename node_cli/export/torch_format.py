"""`--format torch`: readable Python that plain torchdiffeq can solve, and its weights."""

import ast
import inspect
import io
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np
import torch

from node_cli.data.dataset import SPLITS
from node_cli.engines.registry import capabilities_of
from node_cli.export.python_model import model_class
from node_cli.export.python_text import literal, names_literal, numbers_literal
from node_cli.export.readme import torch_readme
from node_cli.export.subject import Files, Subject, cannot_export
from node_cli.expressions import array_operations
from node_cli.models.config import CustomConfig
from node_cli.ode.locking import locking_of
from node_cli.runs.tables import as_text

_FORMAT = 1
# torchdiffeq's names for our methods, or its nearest to them.
_METHODS = {"heun": "heun2", "tsit5": "dopri5", "stiff": "scipy_solver"}


def torch_files(subject: Subject, without_events: bool) -> tuple[Files, list[str]]:
    """Also gives what the user should know of the result."""
    remarks = [*_event_remarks(subject, without_events), *_switch_remarks(subject), *_method_remarks(subject)]
    model, weights = model_class(subject), io.BytesIO()
    torch.save({"format": _FORMAT, "model": model.tensors, "trajectories": _trajectories(subject)}, weights)
    custom = isinstance(subject.config.model, CustomConfig)
    parts = {
        "custom": _template("custom") if custom else "",
        "network": "" if custom else _template("network"),
        "by_rows": _template("arrays") if model.on_arrays else "",
        "operations": _array_operations() if model.on_arrays else "",
        "switches": _template("switches") if _has_switches(subject) else "",
    }
    source = Template(_template("node_model")).substitute(parts, names=_names(subject), model=model.source())
    written: Files = {"node_model.py": source, "weights.pt": weights.getvalue(), **_user_files(subject)}
    return written | {"README.md": torch_readme(subject, remarks)}, remarks


def _template(name: str) -> str:
    return (files("node_cli.export") / "python" / f"{name}.py.template").read_text(encoding="utf-8")


def _array_operations() -> str:
    """The very source that the run computed with, without its docstring."""
    source = inspect.getsource(array_operations)
    return "\n\n" + "".join(source.splitlines(keepends=True)[ast.parse(source).body[1].lineno - 1 :])


def _has_switches(subject: Subject) -> bool:
    """That the run's engine followed."""
    followed = subject.model.dynamics is not None and capabilities_of(subject.config.engine).events
    return followed and locking_of(subject.model.system) is not None


def _switch_remarks(subject: Subject) -> list[str]:
    remark = "The equations have switches. solve() lands on them, but odeint alone may step over one."
    return [f"{remark} Neither gives a gradient for a switch's time."] if _has_switches(subject) else []


def _event_remarks(subject: Subject, without_events: bool) -> list[str]:
    events = subject.model.dynamics.events if subject.model.dynamics else ()
    names = ", ".join(repr(event.name) for event in events)
    if events and not without_events:
        fix = "Use --format c, which has them, or add --without-events for the field between them alone."
        raise cannot_export(f"A field for torchdiffeq cannot hold the model's events: {names}.", fix)
    return [f"These events are left out, so its solutions are not the run's: {names}."] if events else []


def _method(subject: Subject) -> str:
    """For solver=auto, what the run's own trajectories called for."""
    return "stiff" if subject.method.automatic and subject.model.accuracy.stiff else subject.method.base


def _method_remarks(subject: Subject) -> list[str]:
    nearest = {"tsit5": "dopri5", "stiff": "SciPy's LSODA"}.get(_method(subject))
    if nearest is None or subject.model.dynamics is None:
        return []
    return [f"torchdiffeq has no {_method(subject)}, so solve() uses {nearest} at the same tolerances."]


def _names(subject: Subject) -> str:
    model, method = subject.model, subject.method
    classical = method.name == "rk4" and not subject.three_eighths_rule
    solver = {
        "method": "classical_rk4" if classical else _METHODS.get(_method(subject), method.base),
        "adaptive": method.adaptive,
        "rtol": method.rtol,
        "longest_step": method.longest_step,
    }
    if _has_switches(subject) and not method.adaptive:
        solver |= {"a": method.tableau.a.tolist(), "dense": method.tableau.dense.tolist()}
    headers = names_literal([str(as_text(name)) for name in subject.columns])
    values = {
        "STATES": names_literal(model.states),
        "OBSERVABLES": names_literal(model.observation.names),
        "INPUTS": names_literal(model.layout.inputs if model.dynamics else model.layout.cells),
        "CONSTANTS": names_literal(subject.constants),
        "DIFFERENCES": literal(model.observation.orders),
        "CSV_COLUMNS": f"dict(zip({headers}, {numbers_literal([*subject.columns.values()], 1)}))",
        "SOLVER": literal(solver),
        'SOLVER["atol"]': numbers_literal(subject.atol, 0),
        "DTYPE": subject.placement.dtype,
    }
    return "\n".join(f"{name} = {value}" for name, value in values.items())


def _trajectories(subject: Subject) -> dict[str, dict[str, Any]]:
    timeline, layout, tensor = subject.timeline, subject.model.layout, subject.placement.tensor
    if subject.model.dynamics is None:
        inputs = np.nan_to_num(timeline.columns(layout.cells))[..., None]
    else:
        inputs = timeline.inputs.reshape(len(timeline), len(layout.inputs), layout.terms)
    each = zip(timeline.trajectories, timeline.args(), np.split(inputs, timeline.offsets[1:-1]), strict=True)
    return {
        trajectory.id: {
            "label": as_text(trajectory.id),
            "start": float(trajectory.start),
            "t": torch.tensor(trajectory.t, dtype=torch.float64),
            "split": [SPLITS[split] for split in trajectory.split],
            "constants": tensor(constants),
            "inputs": tensor(polynomials),
        }
        for trajectory, constants, polynomials in each
    }


def _user_files(subject: Subject) -> Files:
    copies: Files = {}
    for path in sorted(subject.python.rglob("*.py")):
        copies[f"source/{path.relative_to(subject.python).as_posix()}"] = source = path.read_bytes()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom) and _imports_this_package(node):
                message = "The model imports node_cli, so it cannot run without this package."
                raise cannot_export(message, "Use --format c.", (str(path), node.lineno))
    return copies


def _imports_this_package(node: ast.Import | ast.ImportFrom) -> bool:
    names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
    return any(name.partition(".")[0] == "node_cli" for name in names)
