"""NumPy, MATLAB and HDF5 files, as single arrays and as tables."""

import pickle
import sys

import numpy as np
import pytest
from scipy import io, sparse

from node_cli.data.arrays import read_array
from node_cli.data.config import TableConfig
from node_cli.data.dataset import Wanted
from node_cli.data.elements import abridged, find_arrays
from node_cli.data.table.load import load_table
from node_cli.diagnostic import DiagnosticError
from node_cli.expressions.shapes import element_names

T = np.array([0.0, 0.5, 2.0, 3.0])
U = np.arange(24.0).reshape(4, 2, 3) / 7


def save_hdf5(path, arrays):
    with pytest.importorskip("h5py").File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values


def save_matlab_73(path, arrays):
    """As MATLAB's save -v7.3 does: a 512-byte header, two axes or more, and those in reverse."""
    with pytest.importorskip("h5py").File(path, "w", userblock_size=512) as file:
        for name, values in arrays.items():
            text = isinstance(values, str)
            file[name] = np.atleast_2d(np.array([*map(ord, values)], np.uint16) if text else values).T
            file[name].attrs["MATLAB_class"] = np.bytes_("char" if text else "double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def save_npz(path, arrays):
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


SAVERS = {
    "npz": save_npz,
    "mat": lambda path, arrays: io.savemat(path, arrays, appendmat=False, do_compression=True),
    "mat73": save_matlab_73,
    "hdf5": save_hdf5,
}
every_format = pytest.mark.parametrize("form", SAVERS)


@pytest.fixture
def save(tmp_path):
    def save(form="npz", name="data.bin", **arrays):
        SAVERS[form](tmp_path / name, arrays)
        return str(tmp_path / name)

    return save


def refused(path, name=None):
    with pytest.raises(DiagnosticError) as raised:
        read_array(path, name, "model.states.u.init")
    assert raised.value.exit_status == 2
    return str(raised.value.diagnostic)


@every_format
def test_an_array_comes_back_with_its_axes_in_order(save, form):
    path = save(form, t=T, u=U, k=2.5, note="hello")
    for name, saved in (("t", T), ("u", U), ("k", np.array(2.5))):
        np.testing.assert_array_equal(read_array(path, name, "key"), saved, strict=True)
    assert "'u' (4 × 2 × 3)" in refused(path)
    assert "no array called 'v'" in refused(path, "v")
    assert "text" in refused(path, "note")


@every_format
def test_complex_numbers_and_damage_are_refused(save, form, tmp_path):
    assert "complex" in refused(save(form, z=U * 1j))
    cut = tmp_path / "cut"
    cut.write_bytes((tmp_path / "data.bin").read_bytes()[:-90])
    assert "cannot be read as" in refused(cut)


def test_nothing_is_unpickled(tmp_path, save, refusal):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    np.save(tmp_path / "objects.npy", np.array([Marker()]))
    assert "objects" in refused(tmp_path / "objects.npy")
    assert "objects" in refused(save(u=np.array([(1.0, Marker())], [("a", float), ("b", object)])))
    assert "objects" in refusal(path=save(t=T, u=np.array([Marker()] * 4)), required=["u"]).message
    (tmp_path / "plain.npy").write_bytes(pickle.dumps(Marker()))
    assert "holds no arrays" in refused(tmp_path / "plain.npy")
    assert not (tmp_path / "unpickled").exists()


def test_hdf5_without_its_library_names_the_extra(save, monkeypatch):
    path = save("hdf5", u=U)
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert "node-train[hdf5]" in refused(path)


def test_a_virtual_dataset_is_not_read_as_zeros(tmp_path):
    h5py = pytest.importorskip("h5py")
    layout = h5py.VirtualLayout((4,), float)
    layout[:] = h5py.VirtualSource(str(tmp_path / "gone.h5"), "u", (4,))
    with h5py.File(tmp_path / "whole.h5", "w") as file:
        file.create_virtual_dataset("u", layout)
    assert "links to other files" in refused(tmp_path / "whole.h5")


def test_a_header_that_promises_too_much_is_refused_before_any_is_read(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
        )
    assert "50,000,000 cells" in refused(tmp_path / "a.npy")


def test_npy_in_fortran_order_and_of_integers(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray([[1, 2, 3], [4, 5, 6]], ">i2"))
    assert read_array(tmp_path / "a.npy", None, "key").tolist() == [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]


def test_matlab_structs_and_sparse_matrices(save):
    path = save("mat", run={"u": U, "inner": {"t": T}}, A=sparse.csc_array(U[0]))
    for name, saved in (("run.u", U), ("t", T), ("A", U[0])):
        np.testing.assert_array_equal(read_array(path, name, "key"), saved, strict=True)


def test_netcdf_fill_values_and_scales_are_applied(save):
    path = save("hdf5", u=np.array([2, -99, 4], np.int16))
    with pytest.importorskip("h5py").File(path, "r+") as file:
        file["u"].attrs.update({"_FillValue": -99, "scale_factor": 0.5, "add_offset": 10.0})
    np.testing.assert_array_equal(read_array(path, None, "key"), [11, np.nan, 12])


@every_format
@pytest.mark.parametrize("time_axis", [0, 1, 2])
def test_elements_become_columns_wherever_the_time_axis_is(save, load, form, time_axis):
    path = save(form, t=T, u=np.moveaxis(U, 0, time_axis), x=np.arange(3.0), y=T**2, note="hello")
    (found,) = load(path=path, optional=[*element_names("u", (2, 3)), "y"]).trajectories
    assert found.t.tolist() == T.tolist()
    assert found.columns["u[1,2]"].tolist() == U[:, 1, 2].tolist()
    assert found.columns["u[0,1]"].tolist() == U[:, 0, 1].tolist()
    assert found.columns["y"].tolist() == (T**2).tolist()


def test_an_axis_of_trajectories_with_covariates_and_a_shared_input(save, load):
    path = save(time=T, usol=U, k=[3.0, 5.0], f=-T)
    keys = {"columns": {"u": "usol"}, "covariates": ["k"], "inputs": ["f"]}
    first, second = load(path=path, axes=["time", "trajectory", "x"], **keys).trajectories
    assert (first.id, second.id, second.covariates) == ("0", "1", {"k": 5.0})
    assert list(second.columns) == ["u[0]", "u[1]", "u[2]", "k", "f"]
    assert second.columns["u[2]"].tolist() == U[:, 1, 2].tolist()
    assert second.columns["f"].tolist() == (-T).tolist()


@pytest.mark.parametrize(
    ("arrays", "keys"),
    [
        ({"t": T, "u": np.eye(4)}, {}),
        ({"t": T, "u": U}, {}),
        ({"t": T, "u": U}, {"optional": ["u[0]", "u[1]", "u[2]"]}),
        ({"t": T, "u": U[:, 0]}, {"optional": ["u"]}),
        ({"u": U[:, 0]}, {"dt": 1.0}),
        ({"t": np.array([T, T]), "u": U[:, 0]}, {}),
        ({"t": T, "u": U}, {"axes": {"u": ["time", "x"]}}),
    ],
)
def test_axes_that_could_be_read_two_ways_are_refused(save, refusal, arrays, keys):
    assert refusal(path=save(**arrays), **keys).key == "dataset.axes"


def test_stated_axes_settle_a_square_array(save, load):
    square = np.arange(16.0).reshape(4, 4)
    (found,) = load(path=save(t=T, x=T, u=square), axes={"u": ["x", "time"]}).trajectories
    assert list(found.columns) == element_names("u", (4,))
    assert found.columns["u[1]"].tolist() == square[1].tolist()


def test_an_array_of_another_length_is_refused_only_if_it_is_wanted(save, load, refusal):
    path = save(t=T, y=T, z=np.ones(5))
    assert load(path=path).columns == ["y"]
    assert "'z' (5)" in refusal(path=path, optional=["z"]).message


def test_an_element_that_is_masked_throughout_is_unmeasured_but_an_empty_array_is_refused(save):
    names, masked = element_names("u", (2, 3)), np.where(np.arange(6).reshape(2, 3) == 4, np.nan, U)
    wanted = Wanted(optional=tuple(names), arrays={"u": (2, 3)})
    found = load_table(TableConfig(path=save(t=T, u=masked)), wanted)
    assert found.columns == [*names[:4], names[5]] and found.notes[-1] == "never measured: u[1,1]"
    with pytest.raises(DiagnosticError, match="has no values"):
        load_table(TableConfig(path=save(t=T, u=U * np.nan)), wanted)


def test_a_matrix_or_records_are_a_plain_table(tmp_path, load, refusal):
    np.save(tmp_path / "m.npy", np.column_stack([T, [1, np.nan, -999, 4]]))
    (found,) = load(path=str(tmp_path / "m.npy"), time=0, columns={"y": 1}, missing=[-999]).trajectories
    np.testing.assert_array_equal([found.t, found.columns["y"]], [T, [1, np.nan, np.nan, 4]])
    np.save(tmp_path / "r.npy", np.rec.fromarrays([T, [1, 2, np.inf, 4]], names=["t", "y"]))
    assert load(path=str(tmp_path / "r.npy"), rows=[0, 2]).stacked("y").tolist() == [1, 2]
    assert refusal(path=str(tmp_path / "r.npy")).line == 3


def test_arrays_are_found_among_names_only_in_full():
    names = ["y", *element_names("u", (3, 5)), "v2", "v1", "w[0]", "w[2]", "H2", "H3"]
    assert [(each.name, each.shape, each.elements[0]) for each in find_arrays(names)] == [
        ("u", (3, 5), "u[0,0]"),
        ("v", (2,), "v1"),
    ]
    assert abridged(names)[:3] == ["y", "u[0,0] to u[2,4]", "v2"]
