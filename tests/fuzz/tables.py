"""Random numbers are saved in a random layout and dialect. The reader must give them back, or refuse."""

import csv
import datetime
import gzip
import io
import re
from collections import Counter
from dataclasses import dataclass, field

import h5py
import numpy as np
import openpyxl
import pandas as pd
from scipy.io import savemat

from node_cli.data.compressed import read_bytes
from node_cli.data.config import TableConfig
from node_cli.data.dataset import Wanted
from node_cli.data.table.load import load_table
from node_cli.diagnostic import DiagnosticError

NAMES = ["prey", "glucose", "A1", "B2", "level", "od600", "x", "y"]
EPOCH = datetime.datetime(2023, 12, 31, 23, 50)
TIMES = [
    str,
    str,
    lambda t: f"{t // 3600}h {t // 60 % 60}m {t % 60}s",
    lambda t: f"{t} s",
    lambda t: f"{t // 3600}:{t // 60 % 60:02}:{t % 60:02}",
    lambda t: (EPOCH + datetime.timedelta(seconds=t)).strftime("%Y-%m-%d-%H-%M-%S"),
    lambda t: (EPOCH + datetime.timedelta(seconds=t)).isoformat(),
]
PREAMBLES = [
    [],
    [],
    [["Results"], []],
    [["Operator", "Kim"], ["Gain", "20"], []],
    [["Rate", "Frames", "Units"], ["100", "5", "mm"], []],
    [["# made by a logger"]],
]
JUNK = ["oops", "1..2", "12abc", "#REF!", "1e999", "3 - 4"]
PIECES = [
    b",",
    b";",
    b"\t",
    b" ",
    b'"',
    b"\n",
    b"\n\n",
    b"#",
    b".",
    b":",
    b"-",
    b"0",
    b"\0",
    b"\xff",
    b"9" * 400,
]
PIECES += [b"time", b"Run 2\n", b"1h", b"NA", b"inf", b"R=1K"]


@dataclass
class Saved:
    grids: list  # For each file, rows of cells: text, or a float for a measurement.
    runs: int = 1  # How many of the runs it holds.
    keys: dict = field(default_factory=dict)  # Those that the layout needs.
    others: dict = field(default_factory=dict)


def plain(random, names, runs, time):
    return Saved([[["time", *names], *([time(t), *values] for t, values in runs[0])]])


def two_row_header(random, names, runs, time):
    (grid,) = plain(random, names, runs, time).grids
    return Saved([[["time", "Probe", *[""] * (len(names) - 1)], ["", *names], *grid[1:]]])


def long(random, names, runs, time):
    rows = [
        [f"s{i}", time(t), name, value]
        for i, run in enumerate(runs)
        for t, values in run
        for name, value in zip(names, values, strict=True)
    ]
    if random.random() < 0.5:
        random.shuffle(rows)
    keys = {"long": {"name": "name", "value": "value"}}
    return Saved([[["id", "time", "name", "value"], *rows]], len(runs), keys, {"trajectory": "id"})


def merged_ids(random, names, runs, time):
    rows = [[f"s{i}" * (t == 0), time(t), *values] for i, run in enumerate(runs) for t, values in run]
    return Saved([[["id", "time", *names], *rows]], len(runs), others={"trajectory": "id"})


def transposed(random, names, runs, time):
    grid = [list(row) for row in zip(*plain(random, names, runs, time).grids[0], strict=True)]
    grid[0][0] = random.choice(["time", "Time (s)", "", "Well"])
    return Saved([grid], keys={"transpose": True})


def stacked(random, names, runs, time):
    grid, titled = [], random.random() < 0.5
    for title, run in zip(["Cold", "Warm", "Hot"], runs, strict=False):
        grid += (
            [[title]] * titled + plain(random, names, [run], time).grids[0] + [[]] * random.randint(titled, 2)
        )
    return Saved([grid], len(runs), {"block": "all"})


def stepped(random, names, runs, time):
    grid, title = [["time", *names]], random.choice(["Step Information: R={}K", "Run {}", "Trial #{}"])
    for number, run in enumerate(runs, 1):
        grid += [[title.format(number)], *plain(random, names, [run], time).grids[0][1:]]
    return Saved([grid], len(runs))


def joined(random, names, runs, time):
    grids = [
        [["time", name], *([time(t), values[i]] for t, values in runs[0] if values[i] is not None)]
        for i, name in enumerate(names)
    ]
    return Saved(grids, others={"join": True})


def time_in_parts(random, names, runs, _):
    forms = {"Date,Hour,Minute,Second": "%F,%H,%M,%S", "Year,DOY,HHMM,sec": "%Y,%j,%H%M,%S"}
    header, form = random.choice([*forms.items(), ("Year,Month,Day,hr,min,sec", "%Y,%b,%d,%H,%M,%S")])
    stamps = [(EPOCH + datetime.timedelta(seconds=t)).strftime(form) for t, _ in runs[0]]
    rows = [[*stamp.split(","), *values] for stamp, (_, values) in zip(stamps, runs[0], strict=True)]
    return Saved([[[*header.split(","), *names], *rows]], keys={"time": header.split(",")})


LAYOUTS = [plain, two_row_header, time_in_parts, long, merged_ids, transposed, stacked, stepped, joined]


def measurements(random):
    """Each run begins with a full row at t = 0, and has gaps later."""
    names, runs = random.sample(NAMES, random.randint(1, 3)), []
    for _ in range(random.randint(1, 3)):
        times = [0, *sorted(random.sample(range(1, 4000), random.randint(2, 6)))]
        runs.append([(t, [value(random, may_lack=t > 0) for _ in names]) for t in times])
    return names, runs


def value(random, may_lack):
    lacks = may_lack and random.random() < 0.1
    return None if lacks else round(random.uniform(-20, 200), random.choice([0, 1, 2, 4]))


def content_of(random, grid):
    grid = [*random.choice(PREAMBLES), *grid, *random.choice([[], [], [[]], [[], ["End of data"]]])]
    if random.random() < 0.04:
        book, file = openpyxl.Workbook(), io.BytesIO()
        for row in grid:
            book.active.append(row)
        book.save(file)
        return file.getvalue()
    separator, gap = random.choice(",;\t|"), random.choice(["", "", "NA", "NaN"])
    mark, width = random.choice("." if separator == "," else ".,"), random.choice([0, max(map(len, grid))])
    file = io.StringIO()
    writer = csv.writer(file, delimiter=separator, lineterminator=random.choice(["\n", "\r\n"]))
    for row in grid:
        cells = [
            gap if x is None else f"{x:.10g}".replace(".", mark) if isinstance(x, float) else x for x in row
        ]
        writer.writerow(cells + [""] * (width - len(cells)))
    text = file.getvalue()
    if random.random() < 0.1:
        return re.sub("(?m)^", lambda _: "\0" * (random.random() < 0.2), text).encode()
    return text.encode(random.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"]))


def arrays_of(random, names, run):
    columns = {"t": np.array([t for t, _ in run], float)}
    columns |= dict(zip(names, np.array([values for _, values in run], float).T, strict=True))
    file, form = io.BytesIO(), random.choice(["npz", "npy", "mat", "hdf5", "parquet"])
    if form == "hdf5":
        with h5py.File(file, "w") as root:
            root.update(columns)
    else:
        writers = {
            "npz": lambda: np.savez(file, **columns),
            "npy": lambda: np.save(file, np.rec.fromarrays(list(columns.values()), names=list(columns))),
            "mat": lambda: savemat(file, columns),
            "parquet": lambda: pd.DataFrame(columns).to_parquet(file),
        }
        writers[form]()
    return file.getvalue()


def damaged(random, content):
    content = bytearray(content)
    for _ in range(random.randint(1, 4)):
        place, other = (random.randrange(len(content) + 1) for _ in range(2))
        piece = random.choice([random.choice(PIECES), content[other : other + 40], b"", random.randbytes(1)])
        content[place : place + random.choice([0, 1, len(piece), random.randrange(30)])] = piece
    return bytes(content)


def with_junk(random, grids):
    cells = [(row, i) for grid in grids for row in grid for i, x in enumerate(row) if isinstance(x, float)]
    row, index = random.choice(cells)
    row[index] = random.choice(JUNK)


def written(random, folder):
    """The kind of case, the config's keys, the names that the model asks for, and the right numbers."""
    names, runs = measurements(random)
    kind = random.choice(["intact", "intact", "without its key", "with a bad cell", "damaged", "damaged"])
    if random.random() < 0.1:
        kind, saved = kind if kind == "damaged" else "intact", Saved([])
        contents = [arrays_of(random, names, runs[0])]
    else:
        saved = random.choice(LAYOUTS)(random, names, runs, random.choice(TIMES))
        if kind == "with a bad cell":
            with_junk(random, saved.grids)
        contents = [content_of(random, grid) for grid in saved.grids]
    keys = saved.others | ({} if kind == "without its key" else saved.keys)
    if kind == "damaged":
        contents = [damaged(random, content) for content in contents]
        extra = [{"transpose": True}, {"block": 1}, {"block": "all"}, {"dt": 1}, {"time": 0}, {"header": 2}]
        extra += [{"trajectory": 0}, {"rows": [1, 3]}, {"long": {"name": 0, "value": 1}}, {"join": True}]
        for each in random.sample(extra, random.choice([0, 0, 1, 2])):
            keys |= each
    keys["path"] = [str(folder / f"{i}.dat") for i in range(len(contents))]
    for i, content in enumerate(contents):
        (folder / f"{i}.dat").write_bytes(gzip.compress(content) if random.random() < 0.1 else content)
    cells = [
        sorted(
            (t, name, x) for t, values in run for name, x in zip(names, values, strict=True) if x is not None
        )
        for run in runs[: saved.runs]
    ]
    asked = random.choice(
        [Wanted(dict.fromkeys(names, "model")), Wanted({}, tuple(names)), Wanted(everything=True)]
    )
    return kind, keys, asked, sorted(cells)


def cells_of(dataset):
    return sorted(
        sorted(
            (t, name, x)
            for name in each.columns
            for t, x in zip(each.t, each.columns[name], strict=True)
            if x == x
        )
        for each in dataset.trajectories
    )


def text_of(path):
    content = read_bytes(str(path), 600)
    return content.decode("utf-16" if content.startswith(b"\xff\xfe") else "utf-8", "replace")


def case(random, folder):
    kind, keys, asked, right = written(random, folder)
    try:
        dataset = load_table(TableConfig(**keys), asked)
    except DiagnosticError:
        return f"{kind}: refused"
    if kind == "damaged":
        return f"{kind}: read"
    if (kind == "without its key" and dataset.findings) or (kind != "intact" and not dataset.measured):
        return f"{kind}: read with a finding, or with nothing to fit"
    found, counts = cells_of(dataset), Counter(name for run in right for _, name, _ in run)
    if kind == "with a bad cell" and asked.everything and 1 in map(counts.get, dataset.unused_columns):
        return f"{kind}: read without the column, which has no number left"
    if asked.everything:  # It may name a column after either row of its header.
        found, right = (sorted(sorted((t, x) for t, _, x in run) for run in each) for each in (found, right))
    assert found == right, (
        kind,
        keys,
        asked.everything,
        text_of(folder / "0.dat"),
        dataset.notes,
    )
    return f"{kind}: read right"
