"""The README.md of an exported folder."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from node_cli.export.name_runs import runs
from node_cli.export.subject import Subject

_C = """# A trained model in C99

    cc -std=c99 -O2 *.c -lm -o predict
    ./predict [--until T] [--step DT]

prints what `node-predict` prints for the run. In a program of your own, include `model.h`, which
documents the calls, and leave out `main.c` and `example.c`. The solver is the run's, {method}, with its
settings in `method.h`. Do not compile with `-ffast-math`: failures are found by their NaNs.

    NodeModel *model = node_open();
    NodeTrajectory data = {{start, constants, rows, t, table, spacing}};
    NodeRequest request = {{0, times, count, NULL}};
    NodeResult result = node_simulate(model, &data, &request, samples);
    node_close(model);

A row's inputs hold from its time to the next row's. With no inputs or doses, one row will do.
"""

_TORCH = """# A trained model for PyTorch

It needs `torch` and `torchdiffeq`. `python node_model.py` prints the run's predictions as CSV.

    from torchdiffeq import odeint
    from node_model import load

    field = load()                              # the first trajectory, or load("ID")
    y = odeint(field, field.y0, field.times)    # field.times begins where y0 holds
    observed = field.observe(field.times, y)

`load(constants={{"name": 2.0}}, inputs=lambda t: [...])` changes what drives it, and `field.solve()` uses the
run's own solver settings ({method}) and ends a step wherever an input jumps. The equations are the class
`Model` in `node_model.py`. `weights.pt` holds tensors and plain values, and no code.
"""


def _listing(title: str, entries: Iterable[tuple[int, str]]) -> str:
    """As a code block, in which names are only text."""
    lines = "".join(f"    {position:>3}  {text}\n" for position, text in _abridged(entries))
    return f"\n## {title}\n\n{lines}" if lines else ""


def _abridged(entries: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    for _, adjacent in groupby(enumerate(entries), lambda pair: pair[1][0] - pair[0]):
        positions, texts = zip(*(entry for _, entry in adjacent), strict=True)
        position = positions[0]
        for run in runs(texts):
            end = position + len(run.names)
            rest = f", and so on by rows, to {run.names[-1]} at {end - 1}" if run.shape else ""
            yield position, run.names[0] + rest
            position = end


def _names(subject: Subject) -> str:
    model = subject.model
    groups = {"States": model.states, "Observables": model.observation.names, "Constants": subject.constants}
    return "".join(_listing(title, enumerate(map(repr, names))) for title, names in groups.items())


def c_readme(subject: Subject, columns: list[str]) -> str:
    spans = dict(subject.model.weights.spans())
    named = [(spans[s.tensor].start + s.element, repr(s.name)) for s in subject.model.scalars]
    lists = _listing("Columns of the table", enumerate(columns)) + _listing(
        "Parameters in node_weights", named
    )
    return _C.format(method=subject.method.name) + _names(subject) + lists


def torch_readme(subject: Subject, remarks: list[str]) -> str:
    inputs = _listing("Inputs", enumerate(map(repr, subject.model.layout.inputs)))
    notes = "".join(f"\n    {remark}\n" for remark in remarks)
    return _TORCH.format(method=subject.method.name) + notes + _names(subject) + inputs
