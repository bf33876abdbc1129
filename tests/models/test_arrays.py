"""Models with arrays: solved by each engine, and fitted to tables and files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import linalg, ndimage, sparse
from scipy.integrate import solve_ivp

import node_cli
from node_cli.diagnostic import DiagnosticError
from node_cli.ode.config import SolverConfig
from node_cli.ode.locking import locked
from node_cli.ode.method import build_method
from node_cli.ode.system import Point
from node_cli.training.scaling import calibrate
from tests.engines.rig import TIGHT, WAYS, Rig, assert_close, both_engines, firing_times, trained
from tests.fitting import fit, train
from tests.problems import backend, dataset, equations, trajectory
from tests.sampling import sampled

TIMES = np.linspace(0, 2, 6)
START = np.random.default_rng(0).uniform(0.5, 1.5, (3, 4))
SECOND_DIFFERENCE = np.eye(6, k=1) - 2 * np.eye(6) + np.eye(6, k=-1)
HEAT = np.array([linalg.expm(0.7 * t * SECOND_DIFFERENCE) @ START.ravel()[:6] for t in TIMES])
ROD = {
    "states": {"u": {"shape": [6], "init": None}},
    "parameters": {"D": {"init": 0.3, "min": 0}},
    "equations": {"u": "D*laplacian(u, 0)"},
}
exhaustive = pytest.mark.exhaustive


def table(values, names):
    return {"t": TIMES, **dict(zip(names, values.T, strict=True))}


def numbered(form, numbers=range(6)):
    return [form.format(number) for number in numbers]


def plate(weights):
    """A field, a row that feeds it and a single number, by SciPy."""

    def slope(t, y):
        u, v, total = y[:12].reshape(3, 4), y[12:16], y[16]
        du = weights[0] * ndimage.laplace(u, mode="mirror") - u * u + np.sin(t) * v
        dv = ndimage.correlate(v, weights[1:], mode="wrap") + u.mean(0) - total
        return np.concatenate([du.ravel(), dv, [u[1, 2] * v.sum()]])

    start = np.concatenate([START.ravel(), np.full(4, weights[0]), [0]])
    return solve_ivp(slope, (0, 2), start, "DOP853", TIMES, rtol=1e-12, atol=1e-13).y.T


SOME_WAYS = [way for way in WAYS if way[0] == "native" or way[1] == "backprop"] + [("torch", "adjoint")]


@pytest.mark.parametrize("way", sampled(SOME_WAYS, len(SOME_WAYS)), ids="-".join)
def test_every_engine_gives_scipys_solution_and_gradient(way):
    rig = Rig.of(
        TIMES,
        states={"u": START.tolist(), "v": {"shape": [4], "init": "D"}, "total": 0},
        parameters=trained(D=0.2, w=[0.3, -1, 0.1]),
        equations={
            "u": "D*laplacian(u, reflect) - u^2 + sin(t)*v",
            "v": "conv(v, w, periodic) + mean(u, 0) - total",
            "total": "u[1, 2]*sum(v)",
        },
    )
    weights, cotangent = rig.weights.numpy(), rig.cotangent()
    solution = rig.gradient(*way, cotangent, name="dopri5", **TIGHT)
    assert_close(solution.outputs, plate(weights), 1e-8)
    changes = [(plate(weights + d) - plate(weights - d)) / 2e-5 for d in 1e-5 * np.eye(4)]
    assert_close(solution.grad_weights, [(each * cotangent.numpy()).sum() for each in changes], 1e-6)


def test_a_network_acts_at_each_element():
    rig = Rig.of(
        TIMES,
        states={"u": START.tolist(), "a": 0.4},
        networks={"n": {"inputs": ["u", "a"], "hidden": [5], "outputs": 2}},
        equations={"u": "n[1]", "a": "n(u[2, 1], a)[0]"},
    )
    y, none = torch.from_numpy(np.append(START, 0.4)), torch.zeros(1, 0, dtype=torch.float64)
    found = rig.model.dynamics.field(Point(y[0], y[0], y[0], y[None], none, none))[0]
    each = torch.stack([rig.model.networks["n"](torch.stack([u, y[-1]])) for u in y[:-1]])
    torch.testing.assert_close(found, torch.cat([each[:, 1], each[9, :1]]))


@pytest.mark.parametrize("points", [3, 300])
def test_a_networks_scale_is_the_rate_where_the_array_moves(points):
    data = dataset(trajectory(TIMES, **{f"u[{i}]": 7 * TIMES * (i < 3) for i in range(points)}))
    config = {"states": {"u": {"shape": [points]}}, "networks": {"n": {"inputs": ["u"]}}}
    model = equations(data, **config, equations={"u": "2*n[0]"})
    calibrate(model, data, backend("torch"))
    assert float(model.networks["n"].scale) == pytest.approx(3.5)


@exhaustive
@both_engines
def test_an_event_on_an_array_has_the_closed_forms_time_and_gradient(engine):
    rig = Rig.of(
        [0, 1.5],
        states={"u": [1, 4, 2]},
        parameters=trained(k=1.0),
        equations={"u": "-k*u"},
        events={
            "refill": {"when": "max(u) - 2", "direction": "down", "set": {"u": "roll(u, 1) + [0, 0, 9]"}}
        },
    )
    assert_close(firing_times(rig.solve(engine, **TIGHT)), [np.log(2)], 1e-8)
    final = np.array([1, 0.5, 11]) * 2 * np.exp(-1.5)
    assert_close(rig.solve(engine, **TIGHT).outputs[-1], final, 1e-8)
    assert_close(rig.derivative(engine, "backprop", 1, 2, **TIGHT), [-1.5 * final[2]], 1e-7)


@pytest.mark.parametrize(
    ("equation", "followed", "untracked"),
    [
        ("-u*where(u > 0, u - roll(u, 1), roll(u, -1) - u)", 0, 0),
        ("abs(u) + max(u, roll(u, 1)) + interp(u, [0, 1], [1, 3])", 0, 0),
        ("where(u > 1, a*(u - 1), 0)", 0, 0),
        ("where(t < a, u, 0) + (mean(u) > a)", 2, 0),
        ("[u[0] > a, u[1] > a, 0]", 2, 0),
        ("a*(u > 1)", 0, 1),
        ("where(u > 0, roll(u, 1), 0)", 0, 1),
        ("roll(u > 0, 1)*u", 0, 1),
        ("sign(u) + floor(u)", 0, 2),
        ("t > a*arange(3)", 0, 1),
    ],
)
def test_a_jump_is_followed_or_reported(equation, followed, untracked):
    rig = Rig.of(TIMES, states={"u": [1, 2, 3]}, parameters=trained(a=1.3), equations={"u": equation})
    modes = rig.model.dynamics.field.modes
    assert (len(modes.switches), len(modes.untracked)) == (followed, untracked)


@exhaustive
@both_engines
def test_a_switch_of_one_number_gives_an_array_the_gradient_of_its_time(engine):
    equations = {"u": "where(sum(u) < top, [1, 2, 3], 0)"}
    rig = Rig.of([0, 2], states={"u": [0, 0, 0]}, parameters=trained(top=3.0), equations=equations)
    rig.problem = locked(rig.problem)
    assert_close(rig.solve(engine, **TIGHT).outputs[-1], [0.5, 1, 1.5], 1e-8)
    assert_close(rig.derivative(engine, "backprop", 1, 2, **TIGHT), [0.5], 1e-7)


@exhaustive
@both_engines
@pytest.mark.parametrize("first", [0, 10])
def test_a_narrow_peak_in_a_table_of_time_is_integrated_exactly(engine, first):
    """Also where the table is level, and the step control sees nothing of its points."""
    equations = {"y": f"interp(t, [{first}, 50, 50.01, 50.03, 90], ys)"}
    rig = Rig.of([0, 100], states={"y": 0}, parameters=trained(ys=[0, 0, 7, 0, 0]), equations=equations)
    rig.problem = locked(rig.problem)
    assert_close(rig.solve(engine).outputs[-1], [7 * 0.015], 1e-7)
    areas = [25 + first / 2, 25.005 - first / 2, 0.015, 19.995, 29.985]
    assert_close(rig.derivative(engine, "backprop", 1, 0), areas, 1e-7)


@exhaustive
@both_engines
def test_a_condition_on_a_table_of_a_state_is_followed(engine):
    """x falls through every point. The condition holds from x = 2 - 0.5/a down to x = 0.5/a."""
    equations = {"x": -1, "y": "interp(x, [0, 1, 2], [0, a, 0]) > 0.5"}
    rig = Rig.of([0, 5], states={"x": 3, "y": 0}, parameters=trained(a=2.0), equations=equations)
    rig.problem = locked(rig.problem)
    assert_close(rig.solve(engine).outputs[-1], [-2, 1.5], 1e-7)
    assert_close(rig.derivative(engine, "backprop", 1, 1), [0.25], 1e-7)


@exhaustive
@both_engines
def test_each_element_under_a_root_may_reach_zero(engine):
    heights = np.array([0, 1, 16])
    rig = Rig.of(
        [0, 3], states={"h": heights.tolist()}, parameters=trained(k=1.0), equations={"h": "-k*sqrt(h)"}
    )
    assert_close(rig.solve(engine, **TIGHT).outputs[-1], [0, 0, 2.5**2], 1e-7)
    assert_close(rig.gradient(engine, "backprop", **TIGHT).grad_weights, [-3 * 2.5], 1e-5)


@pytest.mark.parametrize(
    "names", sampled([numbered("u{}"), numbered("u[{}]"), numbered("u_{:02} (K)", range(1, 7))], 3), ids=min
)
def test_an_array_is_fitted_to_its_columns_in_any_order(tmp_path, names):
    run = fit(tmp_path, dict(reversed(table(HEAT, names).items())), ROD)
    assert run["D"] == pytest.approx(0.7, rel=1e-5) and not run.warnings
    assert_close(run.table("predictions")[numbered("u[{}]")], HEAT, 1e-5)


@exhaustive
@pytest.mark.parametrize("observe", [{}, {"u1": "u[1]", "ends": "u[[0, -1]]", "heat": "sum(u)"}], ids=len)
def test_an_array_may_be_seen_only_in_part(tmp_path, observe):
    seen = np.column_stack([HEAT[:, [1, 4, 0, 5]], HEAT.sum(1)])
    model = ROD | {"states": {"u": HEAT[0].tolist()}, "observe": observe}
    run = fit(tmp_path, table(seen, ["u1", "u4", "ends0", "ends1", "heat"]), model)
    assert run["D"] == pytest.approx(0.7, rel=1e-5) and not run.warnings


@exhaustive
def test_each_element_of_a_parameter_keeps_within_the_bounds(tmp_path):
    rates = np.array([0.1, 0.4, 0.6, 0.7, 0.8, 2])
    model = ROD | {
        "parameters": {"k": {"init": 0.5, "shape": [6], "min": 0.2, "max": 1}},
        "equations": {"u": "-k*u"},
    }
    run = fit(tmp_path, table(np.exp(-np.outer(TIMES, rates)), numbered("u{}")), model)
    assert_close([run[name] for name in numbered("k[{}]")], rates.clip(0.2, 1), 1e-5)


@exhaustive
def test_a_run_needs_none_of_the_array_files_that_it_read(tmp_path):
    ring = np.roll(np.eye(12), 1, 0) - np.eye(12)
    truth = np.array([linalg.expm(0.7 * t * ring) @ START.ravel() for t in TIMES])
    sparse.save_npz(tmp_path / "ring.npz", sparse.csr_matrix(ring))
    np.savez(tmp_path / "given.npz", start=START.ravel(), guess=np.full(1, 0.3))
    model = {
        "states": {"u": "given.npz:start"},
        "parameters": {"A": "ring.npz", "k": {"init": "given.npz:guess"}},
        "equations": {"u": "k*matmul(A, u)"},
    }
    first = fit(tmp_path, table(truth, numbered("u{}", range(12))), model, "train.steps=1")
    moved = shutil.move(first.result.folder, tmp_path / "moved")
    (tmp_path / "ring.npz").unlink()
    np.savez(tmp_path / "given.npz", start=np.zeros(12), guess=np.ones(1))
    with pytest.raises(DiagnosticError, match="npz:start has changed"):
        node_cli.train(None, [f"resume={moved}", "train.steps=100"])
    (tmp_path / "given.npz").unlink()
    resumed = node_cli.train(None, [f"resume={moved}", "train.steps=100"])
    assert resumed.parameters["k[0]"]["value"] == pytest.approx(0.7, rel=1e-5)
    assert_close(node_cli.load(moved).simulate(times=TIMES)[numbered("u[{}]", range(12))], truth, 1e-5)


@pytest.mark.parametrize(
    ("change", "said", "key"),
    [
        ({"states": {"u": {"shape": [5]}}}, "no element of 'u'", None),
        ({"states": {"u": {"shape": [8], "init": 0}}}, "has shape 6, and the model's 8", None),
        ({"states": {"u": {"shape": [6], "int": 0}}}, "no key 'int'", "model.states.u.int"),
        ({"states": {"u": {"shape": [6], "init": [1, 2]}}}, "does not fit", "model.states.u"),
        ({"states": {"u": {"shape": [6], "init": "arange(5)"}}}, r"shape \[5\], where", "model.states.u"),
        ({"states": {"u": {"shape": [2, 3, 1]}}}, "one or two axes", "model.states.u.shape"),
        ({"states": {"u": "absent.npy"}}, "no file", "model.states.u"),
        ({"parameters": {"D": {"init": [1, -1], "min": 0}}}, "outside its bounds", "model.parameters.D"),
        ({"parameters": {"D": [[1, 2], [3]]}}, "equally long", "model.parameters.D"),
        ({"equations": {"u": "D*(u[1:] - u[:-1])"}}, r"shape \[5\], where shape \[6\]", "model.equations.u"),
        (
            {"events": {"e": {"when": "u - 1", "stop": True}}},
            "single number is needed",
            "model.events.e.when",
        ),
        ({"observe": {"u": "diff(u)"}}, "must be single numbers", "model.observe.u"),
    ],
)
def test_a_wrong_shape_is_refused_at_its_place(tmp_path, change, said, key):
    with pytest.raises(DiagnosticError, match=said) as caught:
        fit(tmp_path, table(HEAT, numbered("u{}")), ROD | change)
    assert caught.value.diagnostic.key == key


@exhaustive
def test_the_manuals_example_finds_its_own_constants(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "arrays.md").read_text(encoding="utf-8")
    (tmp_path / "rod.yaml").write_text(page.split("```yaml")[1].partition("```")[0])
    run = train(tmp_path, tmp_path / "rod.yaml")
    assert (run["alpha"], run["left"]) == pytest.approx((0.1, 1), rel=0.02) and not run.warnings


def test_an_arrays_name_gives_each_element_its_tolerance():
    config, states = SolverConfig(atol={"u[1]": 1e-3, "u": 1e-5, "v": 1e-4}), ["u[0]", "u[1]", "u[2]", "v"]
    method = build_method(config, "backprop", torch.float64, states)
    assert method.atol * np.array(method.sizes) == pytest.approx([1e-5, 1e-3, 1e-5, 1e-4])
