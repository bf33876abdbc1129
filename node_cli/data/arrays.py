"""Arrays of numbers from NumPy, MATLAB and HDF5 files. Nothing is ever unpickled."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from node_cli.data.compressed import inner_path, read_bytes, unpacked
from node_cli.data.dataset import Floats
from node_cli.data.elements import shape_text
from node_cli.data.reading import MAX_CELLS, need, reading_as, refuse_crash, too_large
from node_cli.diagnostic import bad_config, bad_data
from node_cli.expressions.shapes import Shape

_HDF5 = b"\x89HDF\r\n\x1a\n"
_MATLAB_NUMBERS = {"double", "single", "logical", "sparse"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_CONTENTS = {"c": "complex numbers", "S": "text", "U": "text", "M": "dates", "m": "durations"}
_MATLAB_CONTENTS = {"char": "text", "string": "text", "cell": "a cell array", "struct": "several structs"}


@dataclass(frozen=True)
class Stored:
    """An array in an open file, which is read only when it is needed."""

    name: str
    shape: Shape
    load: Callable[[], Any]
    content: str = ""  # What it holds, if that is not real numbers.
    unit: str = ""

    def __str__(self) -> str:
        return f"{self.name!r} ({self.content or shape_text(self.shape)})"

    def values(self, file: str) -> Floats:
        if math.prod(self.shape) > MAX_CELLS and not self.content:
            raise too_large(file, f"{MAX_CELLS:,} cells")
        loaded = None if self.content else np.asarray(self.load())
        if loaded is None or _content(loaded.dtype):
            content = self.content or _content(np.asarray(loaded).dtype)
            fix = "Save it as an array of real numbers."
            if content == _CONTENTS["c"]:
                fix = "Save its real and imaginary parts as two arrays."
            raise bad_data(f"{self.name!r} holds {content}.", fix, file)
        return np.array(loaded, np.float64, order="C").reshape(self.shape)


@dataclass(frozen=True)
class Format:
    name: str
    open: Callable[[str], AbstractContextManager[list[Stored]]]


def read_array(path: str | Path, name: str | None, key: str) -> Floats:
    """The array called `name`, or the file's only one. `key` is the setting that asks for it.

    MATLAB has no vectors, so its rows and columns come back with one axis, and its scalars with none.
    """
    file = str(path)
    if not Path(file).is_file():
        raise bad_config(key, f"There is no file {file}.", "Check the path.")
    if (form := array_format(file)) is None:
        raise bad_config(key, f"{file} holds no arrays.", "Give a .npy, .npz, .mat or HDF5 file.")
    with open_arrays(file, form) as arrays:
        numeric = [each for each in arrays if not each.content]
        found = (numeric or arrays) if name is None else named(arrays, name)
        if len(found) != 1:
            problem = "several arrays" if found else "no array"
            message = f"{file} has {problem}{'' if name is None else f' called {name!r}'}."
            raise bad_config(key, message, f"Name one of: {contents(found or arrays)}.")
        return found[0].values(file)


def named(arrays: list[Stored], name: str) -> list[Stored]:
    """By its whole path, such as run/u or MATLAB's run.u, or else by the path's last part."""
    paths = (name.strip("/"), name.replace(".", "/"))
    whole = [each for each in arrays if each.name in paths]
    return whole or [each for each in arrays if each.name.rpartition("/")[2] == name]


def contents(arrays: list[Stored], limit: int = 12) -> str:
    more = f" and {len(arrays) - limit:,} more" if len(arrays) > limit else ""
    return ", ".join(map(str, arrays[:limit])) + more


def array_format(file: str) -> Format | None:
    """From the content. Only MATLAB 4, which has no signature, is known by its extension."""
    head = read_bytes(file, 4096)
    if head.startswith(b"\x93NUMPY"):
        return Format("a NumPy array", _npy)
    if head.startswith(b"PK\x03\x04"):
        first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return Format("NumPy arrays", _npz) if first_member.endswith(b".npy") else None
    if any(head.startswith(_HDF5, offset) for offset in (0, 512, 1024, 2048)):
        is_matlab = head.startswith(b"MATLAB")
        return Format("a MATLAB file" if is_matlab else "HDF5", partial(_hdf5, is_matlab=is_matlab))
    version_5 = head.startswith(b"MATLAB") and head[126:128] in (b"IM", b"MI") and 0 in head[124:126]
    if version_5 or (inner_path(file).suffix.lower() == ".mat" and 0 in head[:4]):
        return Format("a MATLAB file", _mat)
    return None


@contextmanager
def open_arrays(file: str, form: Format) -> Iterator[list[Stored]]:
    with reading_as(form.name, file), unpacked(file) as plain, form.open(plain) as arrays:
        if not arrays:
            raise bad_data("The file holds no arrays.", "Check that the export finished.", file)
        yield arrays


def _content(dtype: np.dtype[Any]) -> str:
    return "" if dtype.kind in "biuf" else _CONTENTS.get(dtype.kind, "objects or text")


def _fields(name: str, shape: Shape, dtype: np.dtype[Any], load: Callable[[], Any]) -> list[Stored]:
    """An array of records counts as an array for each field."""
    if dtype.names is None or dtype.hasobject:
        return [Stored(name, shape, load, _content(dtype) if math.prod(shape) else "nothing")]

    def field(key: str) -> Any:
        return load()[key]

    parts = ((key, dtype[key]) for key in dtype.names)
    return [
        each
        for key, part in parts
        for each in _fields(f"{name}/{key}", shape + part.shape, part.base, partial(field, key))
    ]


def _numpy_member(name: str, opened: Callable[[], IO[bytes]]) -> list[Stored]:
    def load() -> Any:
        with opened() as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    with opened() as stream:
        first_version = np.lib.format.read_magic(stream) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = header(stream)
    return _fields(name, shape, dtype, load)


@contextmanager
def _npy(file: str) -> Iterator[list[Stored]]:
    def opened() -> IO[bytes]:
        return Path(file).open("rb")

    yield _numpy_member(Path(file).stem, opened)


@contextmanager
def _npz(file: str) -> Iterator[list[Stored]]:
    with zipfile.ZipFile(file) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        arrays = [each for name in members for each in _numpy_member(name[:-4], partial(archive.open, name))]
        is_sparse = {"format.npy", "shape.npy", "data.npy"} <= set(members)
        yield [_scipy_sparse(file, arrays)] if is_sparse else arrays


def _scipy_sparse(file: str, parts: list[Stored]) -> Stored:
    """As scipy.sparse.save_npz writes it."""
    from scipy import sparse

    def load() -> Any:
        matrix = sparse.load_npz(file)
        if matrix.format in ("csr", "csc", "bsr"):  # SciPy would trust their indices.
            matrix.check_format()
        return matrix.toarray()

    return Stored(Path(file).stem, tuple(map(int, named(parts, "shape")[0].values(file))), load)


def _matlab_shape(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1) if len(shape) == 2 else shape


def _matlab_content(kind: str, shape: Shape) -> str:
    if kind in _MATLAB_NUMBERS:
        return "" if math.prod(shape) else "nothing"
    return _MATLAB_CONTENTS.get(kind, f"a MATLAB {kind}")


@contextmanager
def _mat(file: str) -> Iterator[list[Stored]]:
    from scipy import io, sparse

    def load(name: str) -> Any:
        read = partial(io.loadmat, file, appendmat=False, variable_names=[name])
        refuse_crash(read)
        value = read()[name]
        return value.toarray() if sparse.issparse(value) else value

    def members(name: str, value: Any) -> list[Stored]:
        if sparse.issparse(value):
            return [Stored(name, _matlab_shape(value.shape), value.toarray)]
        if value.dtype.names and value.size == 1:
            return [each for key in value.dtype.names for each in members(f"{name}/{key}", value[key].item())]
        return _fields(name, _matlab_shape(value.shape), value.dtype, lambda: value)

    arrays = []
    for name, shape, kind in io.whosmat(file, appendmat=False):
        if kind == "struct" and math.prod(shape) == 1:
            arrays += members(name, load(name))
        elif not name.startswith("__"):
            arrays.append(
                Stored(name, _matlab_shape(shape), partial(load, name), _matlab_content(kind, shape))
            )
    yield arrays


@contextmanager
def _hdf5(file: str, is_matlab: bool) -> Iterator[list[Stored]]:
    h5py = need("h5py", "hdf5", file)
    arrays: list[Stored] = []

    def visit(name: str, node: Any) -> None:
        if is_matlab and (name.startswith("#") or "MATLAB_sparse" in node.parent.attrs):
            return
        if is_matlab and "MATLAB_sparse" in node.attrs:
            arrays.append(Stored(name, (), lambda: None, "a sparse matrix"))
        elif isinstance(node, h5py.Dataset) and (node.is_virtual or node.external):
            # HDF5 would read the parts that it cannot find as zeros.
            arrays.append(Stored(name, node.shape, lambda: None, "links to other files"))
        elif isinstance(node, h5py.Dataset) and is_matlab:
            arrays.append(_matlab_dataset(name, node))
        elif isinstance(node, h5py.Dataset) and node.shape is not None:
            fields = _fields(name, node.shape, node.dtype, partial(_unpacked, node))
            arrays.extend(replace(each, unit=_unit(node)) for each in fields)

    with h5py.File(file, "r", locking=False) as root:
        root.visititems(visit)
        yield arrays


def _unit(node: Any) -> str:
    stated = (np.ravel(node.attrs[key]) for key in node.attrs if key.lower() in ("units", "unit"))
    unit = next((each[0] for each in stated if len(each) == 1), "")
    return (
        unit.decode(errors="replace") if isinstance(unit, bytes) else unit if isinstance(unit, str) else ""
    ).strip()


def _matlab_dataset(name: str, node: Any) -> Stored:
    """MATLAB stores by columns, so HDF5 lists its axes in reverse."""
    kind = node.attrs.get("MATLAB_class", b"double")
    shape = (0,) if node.attrs.get("MATLAB_empty") else node.shape[::-1]
    content = _matlab_content(kind.decode() if isinstance(kind, bytes) else str(kind), shape)
    content = content or (_CONTENTS["c"] if node.dtype.names else _content(node.dtype))
    return Stored(name, _matlab_shape(shape), lambda: node[()].T, content)


def _unpacked(node: Any) -> Any:
    """NetCDF's attributes, by the CF conventions: a fill value is missing, and the rest are scaled."""
    values, attributes = node[()], node.attrs
    if node.dtype.names:
        return values
    gaps = [np.ravel(attributes[key]) for key in ("_FillValue", "missing_value") if key in attributes]
    if gaps:
        values = np.where(np.isin(values, np.concatenate(gaps)), np.nan, values)
    if "scale_factor" in attributes or "add_offset" in attributes:
        scale, offset = attributes.get("scale_factor", 1.0), attributes.get("add_offset", 0.0)
        values = np.asarray(values, np.float64) * scale + offset
    return values
