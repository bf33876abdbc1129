"""loss.add"""

import numpy as np
import pytest
from scipy.integrate import simpson
from scipy.optimize import approx_fprime, minimize
from scipy.stats import norm

import node_cli
from node_cli.diagnostic import DiagnosticError
from node_cli.training.curvature import Hessian
from tests.fitting import decay, fit, noisy, train
from tests.runs.problems import record_of
from tests.sampling import sampled

T = np.linspace(0, 4, 30)
Y = noisy(np.exp(-0.7 * T), 0.02)
TWO_RATES = {
    "states": {"y": 1},
    "parameters": {"a": {"init": 0.2}, "b": {"init": 0.3}},
    "equations": {"y": "-(a + b)*y"},
}
TERMS = "loss.add=['0.1*(a - 2*b)^2', '1e-3*exp(a)']"


def loss(values):
    a, b = values
    return np.mean((np.exp(-(a + b) * T) - Y) ** 2) / Y.var() + 0.1 * (a - 2 * b) ** 2 + 1e-3 * np.exp(a)


@pytest.mark.parametrize("optimizer", sampled(["auto", "lbfgs", "adam"], 3))
def test_added_terms_decide_what_the_data_leave_open(tmp_path, optimizer):
    best = minimize(loss, [0.2, 0.3], method="Nelder-Mead", tol=1e-12)
    run = fit(tmp_path, {"t": T, "y": Y}, TWO_RATES, TERMS, f"optimizer={optimizer}")
    assert [run["a"], run["b"]] == pytest.approx(best.x, abs=1e-5)
    assert run.result.loss == pytest.approx(best.fun, rel=1e-5)
    assert not run.warnings


@pytest.mark.parametrize(
    ("term", "words"),
    [
        ("y^2", "'y' is not a parameter"),
        ("3", "trained parameters"),
        ("t*final(y)", "'t' is not a parameter"),
        ("rate + integral(y)", "it reads 'y'"),
        ("integral(integral(y))", "inside integral"),
        ("integral(y, 0, 1)", "takes 1 argument"),
        ("final(z)", "Unknown name 'z'"),
        ("integral([y, y])", "Reduce it"),
        ("intgral(a)", "Unknown function"),
    ],
)
def test_a_term_of_anything_else_is_refused(tmp_path, term, words):
    model = TWO_RATES | {"define": {"rate": "a*y"}}
    with pytest.raises(DiagnosticError, match=words) as refusal:
        fit(tmp_path, {"t": T, "y": Y}, model, f"loss.add=['a^2', '{term}']")
    assert refusal.value.diagnostic.key == "loss.add.1"


def test_a_plan_that_ends_on_segments_would_leave_an_integral_out(tmp_path):
    with pytest.raises(DiagnosticError, match="leaves out"):
        fit(tmp_path, {"t": T, "y": Y}, TWO_RATES, "loss.add=['integral(y)']", "train.segment=5")


def hessian_of(function, x, step=1e-4):
    moves = step * np.eye(len(x))
    corners = [(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)]
    sums = [[sum(s * function(x + i * a + j * b) for i, j, s in corners) for a in moves] for b in moves]
    return np.array(sums) / (4 * step**2)


def assert_optimum(run, names, residuals, term, guess):
    """Its errors are those of least squares, with the term's curvature as a prior."""
    count = len(residuals(guess))
    best = minimize(
        lambda x: np.mean(residuals(x) ** 2) + term(x), guess, method="BFGS", jac="3-point", tol=1e-12
    )
    slopes = approx_fprime(best.x, residuals)
    variance = np.sum(residuals(best.x) ** 2) / (count - len(guess))
    covariance = variance * np.linalg.inv(slopes.T @ slopes + count / 2 * hessian_of(term, best.x))
    for name, value, error in zip(names, best.x, np.sqrt(np.diag(covariance)), strict=False):
        assert run[name] == pytest.approx(value, abs=0.01 * error)
        assert run.result.parameters[name]["stderr"] == pytest.approx(error, rel=0.01)
    assert run.result.loss == pytest.approx(best.fun, rel=1e-5)
    assert sum(run.result.terms.values()) == pytest.approx(term(best.x), rel=1e-2)
    assert run.result.converged
    assert not run.warnings


MODULE = """import torch

class Field(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Parameter(torch.tensor(0.2)), torch.nn.Parameter(torch.tensor(0.3))

    def forward(self, t, y):
        return -(self.a + self.b) * y

    def lost(self, t, y):
        return self.a * y[:, 0]
"""


def two_rates(folder, kind, *overrides, more=""):
    (folder / "field.py").write_text(MODULE + more)
    written = TWO_RATES | {"states": {"y": None}, "define": {"lost": "a*y"}}
    model = written if kind == "equations" else {"_target_": "field.Field"}
    return fit(folder, {"t": T, "y": Y}, model, *overrides, kind=kind)


def decay_residuals(x):
    return (x[2] * np.exp(-(x[0] + x[1]) * T) - Y) / Y.std()


@pytest.mark.parametrize("kind", sampled(["equations", "custom"], 9))
def test_an_integral_and_a_final_value_decide_what_the_data_leave_open(tmp_path, kind):
    def term(x):
        end = x[2] * np.exp(-4 * (x[0] + x[1]))
        return 0.05 * (x[0] / (x[0] + x[1]) * (x[2] - end) - 0.25) ** 2 + 0.1 * end**2

    run = two_rates(tmp_path, kind, "loss.add=['0.05*(integral(lost) - 0.25)^2', '0.1*final(y^2)']")
    assert_optimum(run, "ab", decay_residuals, term, [0.2, 0.5, 1])
    assert run.result.engine == "native"


def test_a_modules_penalty_is_a_term(tmp_path):
    run = two_rates(tmp_path, "custom", more="    def penalty(self): return 0.1 * (self.a - 2 * self.b)**2")
    assert_optimum(run, "ab", decay_residuals, lambda x: 0.1 * (x[0] - 2 * x[1]) ** 2, [0.2, 0.5, 1])
    assert list(run.result.terms) == ["penalty"]


@pytest.mark.parametrize("term", sampled(["0.3*(k - centre)^2", "0.3*integral((k - centre)^2)/4"], 9))
def test_a_term_pools_the_parameters_of_the_trajectories(tmp_path, term):
    t, owner = np.tile(T, 3), np.repeat(range(3), len(T))
    y = noisy(np.exp(-np.array([0.6, 0.7, 0.75])[owner] * t), 0.05)
    model = decay(0.5, per_trajectory=True)
    model["parameters"]["centre"] = {"init": 1.0}
    run = fit(tmp_path, {"id": owner, "t": t, "y": y}, model, f"loss.add=['{term}']", trajectory="id")
    assert_optimum(
        run,
        ["k[0]", "k[1]", "k[2]", "centre"],
        lambda x: (np.exp(-np.asarray(x)[owner] * t) - y) / y.std(),
        lambda x: 0.3 * np.mean((x[:3] - x[3]) ** 2),
        np.full(4, 0.7),
    )


BALL = {
    "states": {"h": "h0", "v": 0},
    "parameters": {"g": {"init": 9.0}, "e": {"init": 0.7}, "h0": {"init": 2.0}, "level": {"init": 0.5}},
    "equations": {"h": "v", "v": "-g"},
    "events": {
        "bounce": {"when": "h", "direction": "down", "set": {"v": "-e*v"}},
        "top": {"when": "v", "direction": "down", "stop": True},
    },
}


def along_a_bounce(x):
    """It falls, bounces, and stops at the top. The terms are its area, time above a level, and end."""
    g, e, h0, level = x
    fall, top = np.sqrt(2 * h0 / g), e**2 * h0
    above = np.sqrt(2 * (h0 - level) / g) + np.sqrt(2 * (top - level) / g)
    return np.array([2 / 3 * fall * (h0 + e * top), above, top * fall * (1 + e)])


@pytest.mark.parametrize(
    "how",
    sampled(
        ["engine=native", "engine=torch", "sensitivity=forward", "solver=stiff", "sensitivity=adjoint"], 9
    ),
)
def test_terms_and_their_gradients_are_right_through_events_and_switches(tmp_path, how):
    t, terms = np.linspace(0, 2, 5), "loss.add=['integral(h)', 'integral(h > level)', 'final(h*t)']"
    run = fit(tmp_path, {"t": t, "h": 2 - t}, BALL, terms, "loss.sigma.h=1e9", "train.steps=0", how)
    x = np.array([9.0, 0.7, 2.0, 0.5])
    assert list(run.result.terms.values()) == pytest.approx(along_a_bounce(x), rel=1e-5)
    slopes = [each["gradient"] for each in run.result.parameters.values()]
    assert slopes == pytest.approx(approx_fprime(x, along_a_bounce).sum(0), rel=1e-4)


CONTROL = """import torch

class Field(torch.nn.Module):
    states = ["x"]

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(0.3))

    def initial(self, u):
        return u

    def observe(self, t, y):
        return {"force": -self.gain * y[:, 0]}

    def forward(self, t, y):
        return y - self.gain * y
"""


@pytest.mark.parametrize(
    "loss",
    sampled(
        [
            "minimize: 'integral(x^2 + force^2) + 2.414213562373*x^2'",
            "minimize: '2.414213562373*x^2', add: ['integral(x^2)', 'integral(force^2)']",
        ],
        9,
    ),
)
def test_a_module_learns_the_gain_that_riccatis_equation_gives(tmp_path, loss):
    (tmp_path / "field.py").write_text(CONTROL)
    (tmp_path / "fit.yaml").write_text(
        "defaults: [{override /model: custom}, {override /dataset: scenarios}, {override /loss: objective}]\n"
        "dataset: {until: 2, each: {x0: [1, -2, 3]}, validation: 0}\n"
        f"model: {{_target_: field.Field}}\nloss: {{{loss}}}\n"
    )
    run = train(tmp_path, tmp_path / "fit.yaml")
    assert run["gain"] == pytest.approx(1 + np.sqrt(2), rel=1e-5)
    assert run.result.loss == pytest.approx((1 + np.sqrt(2)) * 14 / 3, rel=1e-6)
    assert run.result.engine == "native"
    assert not run.warnings


@pytest.mark.exhaustive
def test_a_black_box_has_integrals_of_its_states_but_no_jumps_in_them(tmp_path):
    t = np.linspace(0, 4, 401)
    data, model = {"t": t, "y": np.exp(-0.7 * t)}, {"hidden": [4]}
    run = fit(tmp_path, data, model, "loss.add=['1e-3*integral(t*y)']", "train.steps=3", kind="mlp")
    area = simpson(t * run.table("predictions")["y"], x=t)
    assert run.result.terms == {"loss.add.0": pytest.approx(1e-3 * area, rel=1e-5)}
    with pytest.raises(DiagnosticError, match="cannot follow"):
        fit(tmp_path, data, model, "loss.add=['integral(y > 0.5)']", kind="mlp")


@pytest.mark.exhaustive
def test_a_method_that_cannot_be_compiled_is_integrated_on_torch(tmp_path):
    more = "    def size(self, t, y): return y if y[0, 0] > 0 else -y"
    terms = "loss.add=['integral(sqrt(size))', 'integral(where(t > 2, y, 0))']"
    run = two_rates(tmp_path, "custom", terms, "train.steps=0", more=more)
    areas = [4 * np.sqrt(Y[0]) * (1 - np.exp(-1)), 2 * Y[0] * (np.exp(-1) - np.exp(-2))]
    assert list(run.result.terms.values()) == pytest.approx(areas, rel=1e-5)
    assert run.result.engine == "torch"
    assert [each["line"] for each in run.findings if each["code"] == "engine-fallback"] == [13]


@pytest.mark.exhaustive
def test_a_run_with_an_integral_resumes_exactly(tmp_path):
    terms = "loss.add=['0.05*(integral(lost) - 0.25)^2']"
    whole, part = (two_rates(tmp_path, "custom", terms, f"train.steps={n}").result.folder for n in (30, 7))
    node_cli.train(None, [f"resume={part}", "train.steps=30"])
    assert record_of(part) == record_of(whole)


@pytest.mark.parametrize("seed", range(20))
def test_the_rows_of_a_hessian_give_it_back_if_it_curves_upward(seed):
    random = np.random.default_rng(seed)
    shared, count, width = random.integers(1, 8), random.integers(1, 4), random.integers(0, 3)
    own, size = shared + np.arange(count * width).reshape(count, width), shared + count * width
    matrix = np.zeros((size, size))
    for places in own:
        places = np.append(np.arange(shared), places)
        root = random.standard_normal((random.integers(1, 4), len(places)))
        matrix[np.ix_(places, places)] += root.T @ root
    matrix = np.diag(np.diag(matrix)) if seed % 4 == 0 else matrix
    hessian = Hessian(lambda move: matrix @ move, random.choice([-3.0, 0.1, 1], size), 1e-13, 48)
    rows = hessian.rows(shared, np.arange(shared), np.arange(0), own, np.ones(size))
    dense = np.pad(rows.shared, ((0, 0), (0, size - shared)))
    np.add.at(dense, (np.arange(len(dense))[:, None], rows.positions), rows.own)
    assert 2 * dense.T @ dense == pytest.approx(matrix, abs=1e-7)


def test_a_hessian_of_low_rank_is_found_in_few_products():
    root = np.random.default_rng(0).standard_normal((5, 200))
    hessian = Hessian(lambda move: root.T @ (root @ move), np.ones(200), 1e-13, 12)
    rows = hessian.rows(200, np.arange(0), np.arange(200), np.zeros((1, 0), int), root[0])
    assert 2 * rows.shared.T @ rows.shared == pytest.approx(root.T @ root, abs=1e-7)


@pytest.mark.exhaustive
def test_an_integral_begins_after_a_steady_start_and_a_final_value_may_be_at_rest(tmp_path):
    model = {
        "states": {"y": 0},
        "parameters": {"k": {"init": 0.5}, "feed": 3.0},
        "equations": {"y": "feed - k*y"},
        "steady_state": {"feed": 1.0},
    }

    def area(k):
        return 12 / k - 2 / k**2 * (1 - np.exp(-4 * k))

    quiet = "loss.sigma.y=1e9", "train.steps=0"
    run = fit(tmp_path, {"t": T, "y": Y}, model, "loss.add=['integral(y)']", *quiet)
    assert run.result.terms["loss.add.0"] == pytest.approx(area(0.5), rel=1e-6)
    assert run.result.parameters["k"]["gradient"] == pytest.approx(area(0.5 + 1e-20j).imag * 1e20, rel=1e-5)
    data = {"t": [*T, np.inf], "y": [*Y, 0]}
    run = fit(tmp_path, data, model, "loss.add=['final(y)']", *quiet)
    assert [run.result.loss, run.result.parameters["k"]["gradient"]] == pytest.approx([6, -12], rel=1e-5)
    with pytest.raises(DiagnosticError, match="has no end"):
        fit(tmp_path, data, model, "loss.add=['integral(y)']")


@pytest.mark.exhaustive
def test_a_likelihood_takes_terms_and_leaves_them_out_of_its_nll(tmp_path):
    def nll(x):
        return -norm.logpdf(Y.std() * decay_residuals(x), 0, x[3]).sum()

    def total(x):
        area = x[2] * (1 - np.exp(-4 * (x[0] + x[1]))) / (x[0] + x[1])
        return nll(x) / len(T) + 0.5 * (x[0] ** 2 + x[1] ** 2) - 2 * area

    more = "    def penalty(self): return 0.5 * sum(each**2 for each in self.parameters()).sum()"
    run = two_rates(tmp_path, "custom", "loss=likelihood", "loss.add=['-2*integral(y)']", more=more)
    best = minimize(total, [0.3, 0.3, 1, 0.02], method="Nelder-Mead", tol=1e-12, options={"maxfev": 5000})
    assert [run["a"], run["b"]] == pytest.approx(best.x[:2], rel=1e-3)
    assert run.result.loss == pytest.approx(best.fun, rel=1e-6)
    assert run.result.nll == pytest.approx(nll(best.x), abs=0.01)
    assert run.result.converged
