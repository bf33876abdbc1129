"""A file of arrays as a table: a row for each time, and a column for each element, such as `u[3,4]`."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from node_cli.data.arrays import Format, Stored, contents, open_arrays
from node_cli.data.dataset import Floats
from node_cli.data.elements import shape_text
from node_cli.data.reading import MAX_CELLS, quoted, too_large
from node_cli.data.table.names import fold, time_rank
from node_cli.data.table.raw import NumberTexts, RawTable, Reading, listed
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, suggest
from node_cli.expressions.shapes import element_names

# What `dataset.axes` calls them. Any other word is an element's axis.
TIME, TRAJECTORY = "time", "trajectory"
_KEY = "dataset.axes"
_ELEMENT = re.compile(r"\[[0-9,]+\]$")


@dataclass(frozen=True)
class _Axes:
    time: int | None = None
    trajectory: int | None = None

    def others(self, array: Stored) -> tuple[int, ...]:
        """The shape of the array at one time. That of a single number is (), however many axes it has."""
        shape = tuple(
            size for axis, size in enumerate(array.shape) if axis not in (self.time, self.trajectory)
        )
        return shape if math.prod(shape) > 1 else ()


def read_array_table(file: str, form: Format, reading: Reading) -> RawTable:
    with open_arrays(file, form) as stored:
        return _Tabulator(file, stored, reading).table(form)


class _Tabulator:
    def __init__(self, file: str, stored: list[Stored], reading: Reading) -> None:
        self.file, self.reading = file, reading
        last = Counter(each.name.rpartition("/")[2] for each in stored)
        self.arrays = {
            name if last[name := each.name.rpartition("/")[2]] == 1 else each.name: each for each in stored
        }
        self.dates = [name for name, each in self.arrays.items() if each.content == "dates" and each.shape]
        self.typed_clock = self._read_clock()
        self.axes = self._stated_axes()
        self.asked = {_ELEMENT.sub("", name) for name in reading.expected}
        self.asked |= {name.rstrip("0123456789") for name in reading.expected if name.endswith("0")}
        self.trajectories = self._stated_length(TRAJECTORY)
        self.times = self._stated_length(TIME) or self._count_times()

    def table(self, form: Format) -> RawTable:
        placed = {name: axes for name in self.arrays if (axes := self._place(name)) is not None}
        count = self.trajectories or 1
        width = sum(math.prod(axes.others(self.arrays[name])) for name, axes in placed.items())
        if width * count * self.times > MAX_CELLS:
            raise too_large(self.file, f"{MAX_CELLS:,} cells")
        headers = [
            h for name, axes in placed.items() for h in element_names(name, axes.others(self.arrays[name]))
        ]
        blocks = [self._columns(self.arrays[name], axes) for name, axes in placed.items()]
        ids = None
        if self.trajectories:
            ids, headers = len(headers), [*headers, "trajectory" if TRAJECTORY not in headers else ""]
            blocks.append(np.repeat(np.arange(count, dtype=np.float64), self.times)[None])
        values, lines = np.concatenate(blocks), np.arange(1, count * self.times + 1, dtype=np.int64)
        notes = [f"{form.name}: {listed([self._described(name, axes) for name, axes in placed.items()])}"]
        if left := [each for name, each in self.arrays.items() if name not in placed]:
            notes.append(f"not read: {contents(left)}")
        owners = [name for name, block in zip(placed, blocks, strict=False) for _ in range(len(block))]
        units = {column: unit for column, name in enumerate(owners) if (unit := self.arrays[name].unit)}
        durations, instants = (
            frozenset(column for column, name in enumerate(owners) if (name, content) == self.typed_clock)
            for content in ("durations", "dates")
        )
        raw = RawTable(self.file, headers, NumberTexts(values), lines, notes, decimal=".", ids=ids)
        return replace(raw, units=units, durations=durations, instants=instants)

    def _read_clock(self) -> tuple[str, str] | None:
        """If the times are NumPy's durations or dates, makes them seconds. Gives their name and content."""
        numeric = {name: each for name, each in self.arrays.items() if each.shape and not each.content}
        clock = self._time_vector(numeric) or self._time_vector(self.arrays)
        if clock is None or not clock.content:
            return None
        if clock.content not in ("durations", "dates"):
            message, fix = f"{quoted(clock.name)} holds {clock.content}.", "Save the times as numbers."
            raise self._refusal(message, f"{fix} Or set dataset.time or dataset.dt.", "dataset.time")
        name = next(name for name, each in self.arrays.items() if each is clock)
        self.arrays[name] = Stored(clock.name, clock.shape, lambda: self._seconds(clock))
        return name, clock.content

    def _seconds(self, clock: Stored) -> Floats:
        values = clock.load()
        if clock.content == "dates":  # Seconds since 1970 have room for microseconds.
            written, values = values, values.astype("datetime64[us]") - np.datetime64(0, "us")
            if len(np.unique(values)) < len(np.unique(written)):
                message = f"{quoted(clock.name)} has dates that are less than a microsecond apart."
                raise self._refusal(message, "Subtract the first, and save the durations.", "dataset.time")
        return np.asarray(values / np.timedelta64(1, "s"))

    def _stated_axes(self) -> dict[str, _Axes]:
        """A list under `axes` is for every array with that many axes, and a mapping names each array."""
        stated: dict[str, _Axes] = {}
        for name, words in self.reading.axes:
            if name is None:
                chosen = [
                    n for n, each in self.arrays.items() if len(each.shape) == len(words) and not each.content
                ]
                if not chosen:
                    raise self._refusal(f"No array has {len(words)} axes.", f"There are {self._contents}.")
            elif name not in self.arrays:
                raise self._refusal(f"There is no array {quoted(name)}.", suggest(name, self.arrays))
            elif len(self.arrays[name].shape) != len(words):
                message = f"{len(words)} axes are listed for {self.arrays[name]}."
                raise self._refusal(message, "Give a word for each axis.")
            else:
                chosen = [name]
            axes = _Axes(*(words.index(word) if word in words else None for word in (TIME, TRAJECTORY)))
            stated |= dict.fromkeys(chosen, axes)
        return stated

    def _stated_length(self, word: str) -> int | None:
        along = {name: axis for name, axes in self.axes.items() if (axis := getattr(axes, word)) is not None}
        lengths = {self.arrays[name].shape[axis]: self.arrays[name] for name, axis in along.items()}
        if len(lengths) > 1:
            message = f"The {word} axes differ in length: {contents(list(lengths.values()))}."
            raise self._refusal(message, "List each array's own axes, as in {u: [time, x], v: [x, time]}.")
        return next(iter(lengths), None)

    def _count_times(self) -> int:
        """The length of the time vector; or without one, of a plain table."""
        numeric = {name: each for name, each in self.arrays.items() if each.shape and not each.content}
        if (clock := self._time_vector(numeric)) is not None:
            if max(clock.shape) != math.prod(clock.shape):
                raise self._unsettled(clock, f"The times are {clock}, which is no vector.")
            return max(clock.shape)
        if not numeric:
            raise self._refusal("The file has no arrays of real numbers.", f"It has {self._contents}.", None)
        used = [each for name, each in numeric.items() if self._is_used(name)] or list(numeric.values())
        tables = [each for each in used if max(each.shape) < math.prod(each.shape)]
        lengths = {max(each.shape) for each in used}
        if not tables and len(lengths) == 1:
            return lengths.pop()
        if len(numeric) == 1 and len(used[0].shape) == 2 and self.reading.time is not None:
            self.axes[next(iter(numeric))] = _Axes(time=0)  # The time is one of its columns.
            return used[0].shape[0]
        if self.reading.time is not None:
            message = f"There is no array {quoted(str(self.reading.time))}."
            raise self._refusal(message, f"Name one of: {self._contents}.", "dataset.time")
        if not self.reading.has_dt:
            fix = f"Set dataset.time to its name or position, or dataset.dt. There are {self._contents}."
            raise self._refusal("No array is plainly the time.", fix, "dataset.time")
        raise self._unsettled(
            (tables or used)[0], f"Nothing shows which axis is the time in {contents(used)}."
        )

    def _time_vector(self, numeric: dict[str, Stored]) -> Stored | None:
        if self.reading.time is not None:
            alike = [each for name, each in numeric.items() if fold(name) == fold(str(self.reading.time))]
            return numeric.get(str(self.reading.time), alike[0] if alike else None)
        ranks = {name: rank for name in numeric if (rank := time_rank(name)) is not None}
        ranks = ranks or {name: 0 for name in self.dates if name in numeric and len(self.dates) == 1}
        return numeric[min(ranks, key=ranks.__getitem__)] if ranks and not self.reading.has_dt else None

    def _is_asked(self, name: str) -> bool:
        return fold(name) in self.asked

    def _is_used(self, name: str) -> bool:
        return self.reading.everything or self._is_asked(name)

    def _place(self, name: str) -> _Axes | None:
        """None for an array that is no part of the table."""
        array, stated = self.arrays[name], self.axes.get(name)
        if stated is not None:
            return None if stated == _Axes() and not self._is_asked(name) else stated
        is_axis = name != TIME and any(name in words for _, words in self.reading.axes)
        if is_axis and not self._is_asked(name):
            return None  # The coordinates of the axis that is called after it.
        if array.content or self.times not in array.shape:
            return self._without_time(name) if self._is_asked(name) else None
        axes = _Axes(time=array.shape.index(self.times))
        others = axes.others(array)
        if self.times in others:
            doubt = f"Several axes of {array} are as long as the time."
        elif self.trajectories and others:
            doubt = f"Any axis of {array} but the time could be the trajectories'."
        elif others and not self._has_shape(name, len(others)):
            doubt = f"An axis of {array} could count trajectories."
        else:
            return axes
        if self._is_used(name):
            raise self._unsettled(array, doubt)
        return None

    def _has_shape(self, name: str, axes: int) -> bool:
        """Whether the model asks for the array with so many axes. With one, it is a plain table."""
        aliases = [fold(new) for old, new in self.reading.renamed if old == name] or [fold(name)]
        expected = self.reading.expected
        if any(element_names(alias, (1,) * axes)[0] in expected for alias in aliases):
            return True
        as_number = any(alias in expected and f"{alias}0" not in expected for alias in aliases)
        return axes == 1 and (self.reading.everything or not as_number)

    def _without_time(self, name: str) -> _Axes:
        array = self.arrays[name]
        if array.content:
            array.values(self.file)  # Which says what it holds.
        if math.prod(array.shape) == 1:
            return _Axes()
        if array.shape == (self.trajectories,):
            return _Axes(trajectory=0)
        message = f"No axis of {array} has the length of the time, {self.times}."
        fix = "Save it with a value for each time, or set dataset.time."
        for other, each in self.arrays.items():
            if len(each.shape) == 2 and {*each.shape} == {self.times, math.prod(array.shape)}:
                axes = ", ".join(TIME if size == self.times else TRAJECTORY for size in each.shape)
                setting = f"'{_KEY}={{{other}: [{axes}]}}'"
                raise self._refusal(
                    message, f"If it has a value for each trajectory, set {setting}. Otherwise: {fix}"
                )
        if len(array.shape) == 1 and not self.trajectories:
            fix += f" If it has a value for each trajectory, {_KEY} must say which axis counts them."
        raise self._refusal(message, fix, None)

    def _columns(self, array: Stored, axes: _Axes) -> Floats:
        """A row of the result is a column of the table, with one trajectory after another."""
        values, ends = array.values(self.file), []
        for axis in (axes.trajectory, axes.time):
            values = values if axis is not None else values[..., None]
            ends.append(values.ndim - 1 if axis is None else axis)
        values = np.moveaxis(values, ends, (-2, -1))
        rows = (self.trajectories or 1, self.times)
        return np.broadcast_to(values, values.shape[:-2] + rows).reshape(-1, math.prod(rows))

    def _described(self, name: str, axes: _Axes) -> str:
        words = {axes.time: " times", axes.trajectory: " trajectories"}
        sizes = [f"{size}{words.get(axis, '')}" for axis, size in enumerate(self.arrays[name].shape)]
        return f"{quoted(name)} ({' × '.join(sizes) or shape_text(())})"

    @property
    def _contents(self) -> str:
        return contents(list(self.arrays.values()))

    def _unsettled(self, array: Stored, message: str) -> DiagnosticError:
        spare = iter("xyz" + "w" * len(array.shape))
        time = array.shape.index(self.times) if getattr(self, "times", None) in array.shape else 0
        example = ", ".join(TIME if axis == time else next(spare) for axis in range(len(array.shape)))
        name = next(name for name, each in self.arrays.items() if each is array)
        fix = f"Call each axis time, trajectory or any other word, as in {_KEY}={{{name}: [{example}]}}."
        return self._refusal(message, fix)

    def _refusal(self, message: str, fix: str, key: str | None = _KEY) -> DiagnosticError:
        return DiagnosticError(Diagnostic(Code.BAD_DATA, message, fix, file=self.file, key=key))
