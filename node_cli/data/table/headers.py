"""Matching the names in a config with a file's columns, forgiving case, spaces and a trailing unit."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from itertools import product

from node_cli.data.config import Column
from node_cli.data.elements import Array, find_arrays
from node_cli.data.reading import quoted
from node_cli.data.table.elements import element_columns
from node_cli.data.table.names import fold, tidy, without_unit
from node_cli.data.table.raw import RawTable, listed
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, MissingColumn, bad_data, suggest
from node_cli.expressions.shapes import Shape, element_names

# How a name and a header are each reduced before they are compared, the strictest first.
_LIKENESSES: tuple[tuple[Callable[[str], str], Callable[[str], str]], ...] = (
    (tidy, str),
    (tidy, without_unit),
    (fold, fold),
    (fold, lambda header: fold(without_unit(header))),
)


class Headers:
    """A raw table's columns under their current names: the file's, until `rename` is called."""

    def __init__(self, raw: RawTable) -> None:
        self.raw = raw
        self.names = [(raw.title(column), column) for column in range(len(raw.headers))]
        self.renamed: dict[int, str] = {}
        self.new_names: dict[str, int] = {}  # In the order written. A column may have several.

    def rename(self, columns: Mapping[str, Column], key: str) -> None:
        for name, header in columns.items():
            self.new_names |= self._elements(str(name), header) or {
                str(name): self.find(header, f"{key}.{name}")
            }
        new = list(self.new_names.items())
        self.renamed = {column: name for name, column in reversed(new)}
        taken = {name for name, _ in new}
        self.names = new + [
            pair for pair in self.names if pair[1] not in self.renamed and pair[0] not in taken
        ]

    def name_elements(self, arrays: Mapping[str, Shape], others: Collection[object]) -> None:
        """Call the columns of these arrays as the model does. `others` are asked for as they are."""
        found = element_columns(arrays, self.names, others, self.raw.file)
        taken = set(found.values())
        self.names = [*found.items(), *(pair for pair in self.names if pair[1] not in taken)]

    def _elements(self, name: str, header: Column) -> dict[str, int]:
        """Renaming an array renames all its columns."""
        array = self._arrays.get(str(header))
        if array is None or header in self._positions:
            return {}
        columns = (self._positions[element] for element in array.elements)
        return dict(zip(element_names(name, array.shape), columns, strict=True))

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {header: column for column, header in enumerate(self.raw.headers)}

    @cached_property
    def _arrays(self) -> dict[str, Array]:
        arrays = find_arrays(self.raw.headers, least=2)
        return {array.name: array for array in arrays if array.elements[0].endswith("]")}

    def find(self, reference: Column, key: str | None) -> int:
        found = self.match([reference]) or self.positions([reference])
        if reference not in found:
            raise self.absent(reference, key)
        return found[reference]

    def has(self, reference: Column) -> bool:
        return bool(self.match([reference]) or self._elements("", reference))

    def match(self, references: list[Column], barred: frozenset[int] = frozenset()) -> dict[Column, int]:
        """The column of each reference that has one.

        A column that matched strictly is not matched loosely.
        """
        width = len(self.raw.headers)
        found: dict[Column, int] = {
            ref: ref for ref in references if isinstance(ref, int) and 0 <= ref < width
        }
        taken: set[int] = set()
        aliases = [pair for pair in self.raw.aliases if pair[1] not in self.renamed]
        for names, (reduce_name, reduce_header) in product((self.names, aliases), _LIKENESSES):
            pending = [ref for ref in dict.fromkeys(references) if ref not in found]
            columns: dict[str, list[int]] = {}
            for name, column in names if pending else ():
                if column not in taken:
                    columns.setdefault(reduce_header(name), []).append(column)
            matches = {ref: columns[form] for ref in pending if (form := reduce_name(str(ref))) in columns}
            self._refuse_ambiguity(matches, exact=reduce_header is str)
            found |= {ref: column for ref, (column, *_) in matches.items()}
            taken |= barred | {column for column, *_ in matches.values()}
        return found

    def positions(self, references: list[Column]) -> dict[Column, int]:
        """The references that are digits, read as positions. Use it for those that matched no header."""
        digits = [ref for ref in references if str(ref).isascii() and str(ref).isdigit()]
        return {ref: int(ref) for ref in digits if int(ref) < len(self.raw.headers)}

    def absent(
        self, reference: Column, key: str | None, taken: Collection[int | None] = ()
    ) -> DiagnosticError:
        """The `taken` columns have another part to play, and so cannot have been meant."""
        width, name = len(self.raw.headers), str(reference)
        message = f"The table has no column {quoted(name)}."
        new = [new for column, new in self.renamed.items() if fold(self.raw.title(column)) == fold(name)]
        if name.lstrip("-").isdigit():
            fix = f"Positions run from 0 to {width - 1}."
        elif new:
            fix = f"dataset.columns renames it first: write {quoted(new[0])}."
        elif self.raw.no_header:
            fix = self.by_position(name)
        else:
            known = [name for name, column in (*self.names, *self.raw.aliases) if column not in taken]
            fix = (
                f"{suggest(name, known)} " * bool(known)
                + "To read it from another header, set dataset.columns."
            )
        cause = MissingColumn(name)
        return DiagnosticError(
            Diagnostic(Code.BAD_DATA, message, fix, file=self.raw.file, key=key, cause=cause)
        )

    def by_position(self, name: str) -> str:
        last = len(self.raw.headers) - 1
        return (
            f"{self.raw.no_header} Name the columns by position, from 0 to {last}, "
            f"as in dataset.columns={{{name}: {last}}}."
        )

    def _refuse_ambiguity(self, matches: dict[Column, list[int]], exact: bool) -> None:
        owners: dict[int, Column] = {}
        for reference, columns in matches.items():
            if len(set(columns)) > 1:
                choices = listed([f"{quoted(self.raw.title(column))} at {column}" for column in columns])
                fix = f"Give its position, as in dataset.columns={{{reference}: {columns[0]}}}."
                fix += " To fit replicates, give each a name so, and list them all under model.observe."
                raise bad_data(
                    f"{quoted(str(reference))} fits several columns: {choices}.", fix, self.raw.file
                )
            if (owner := owners.setdefault(columns[0], reference)) != reference and not exact:
                header = quoted(self.raw.title(columns[0]))
                message = f"Column {header} fits both {quoted(str(owner))} and {quoted(str(reference))}."
                raise bad_data(message, "Say which it is under dataset.columns.", self.raw.file)
