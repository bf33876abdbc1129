import numpy as np
import pytest
import torch

from node_cli.diagnostic import DiagnosticError
from node_cli.training.scaling import calibrate
from node_cli.training.simulation import simulate
from tests.problems import backend, dataset, equations, trajectory

DATA = dataset(trajectory([0, 1, 2], y=[2, 1, 0.5], dose=0))
VALID = {"states": {"y": 1}, "parameters": {"k": {"init": 1}}, "equations": {"y": "-k*y"}}
STOP = {"stop": True}


@pytest.mark.parametrize(
    ("change", "key", "says"),
    [
        ({"equations": {"y": "-kk*y"}}, "model.equations.y", "Did you mean 'k'"),
        ({"equations": {"y": "1", "z": "1"}}, "model.equations.z", "not a state"),
        ({"states": {"y": 1, "z": 0}}, "model.states.z", "no equation"),
        ({"states": {"y": "2*y"}}, "model.states.y", "not states"),
        ({"states": {"y": "first(z)"}}, "model.states.y", "no column 'z'"),
        ({"states": {"z": None}, "equations": {"z": 1}}, "model.states.z", "no column"),
        ({"parameters": {"k": 1, "t": 1}}, "model.parameters.t", "cannot be a name"),
        ({"parameters": {"k": 1, "y": 1}}, "model.parameters.y", "also among"),
        ({"parameters": {"k": {"init": 2, "max": 1}}}, "model.parameters.k", "outside its bounds"),
        ({"define": {"a": "b", "b": "a"}}, "model.define.a", "depends on itself"),
        ({"define": {"unused": "sine(y)"}}, "model.define.unused", "Did you mean 'sin'"),
        ({"equations": {"y": "y[0]"}}, "model.equations.y", "cannot be indexed"),
        ({"equations": {"y": "diff(y)"}}, "model.equations.y", "observe"),
        ({"networks": {"n": {"inputs": ["y"]}}, "equations": {"y": "n[1]"}}, "model.equations.y", "1 output"),
        ({"networks": {"n": {"inputs": ["y"], "activation": "tahn"}}}, "model.networks.n.activation", "tanh"),
        ({"events": {"e": {"when": "y < 1"} | STOP}}, "model.events.e.when", "crosses zero"),
        ({"events": {"e": {"when": "y", "at": [1]} | STOP}}, "model.events.e", "2 triggers"),
        ({"events": {"e": {"when": "y"}}}, "model.events.e", "no action"),
        ({"events": {"e": {"rows": "does"} | STOP}}, "model.events.e.rows", "dose"),
        ({"events": {"e": {"at": [1], "set": {"y": "dt"}}}}, "model.events.e.set.y", "every_step"),
    ],
)
def test_a_mistake_is_named_by_its_key(change, key, says):
    with pytest.raises(DiagnosticError, match=says) as refusal:
        equations(DATA, **VALID | change)
    assert refusal.value.diagnostic.key == key


def test_names_that_are_not_reserved_can_be_declared():
    names = ["e", "I", "gamma", "lambda", "χ", "NO", "on", "cos", "weights", "forward"]
    parameters = {name: {"init": 0.1} for name in names}
    model = equations(
        DATA, states={"y": "first(y)"}, parameters=parameters, equations={"y": f"-({'+'.join(names)})*y"}
    )
    np.testing.assert_allclose(
        simulate(model, DATA, backend()).states[:, 0], 2 * np.exp([0, -1, -2]), rtol=1e-6
    )


def test_a_network_applied_to_other_arguments_shares_its_weights():
    config = {"networks": {"n": {"inputs": ["y"]}}, "observe": {"y": "n[0] - n(y)[0]", "dose": "n(2*y)[0]"}}
    model = equations(DATA, **VALID | config)
    found = simulate(model, DATA, backend())
    expected = model.networks["n"](torch.tensor(2 * found.states)).detach()
    assert not found.observables[:, 0].any()
    np.testing.assert_allclose(found.observables[:, 1:], expected, rtol=1e-12)


def test_networks_are_scaled_so_that_units_do_not_matter():
    def prediction(length, time):
        t = np.linspace(0, 2, 9)
        data = dataset(trajectory(t * time, y=length * np.exp(-t)))
        model = equations(
            data, states={"y": None}, networks={"n": {"inputs": ["y"]}}, equations={"y": "n[0]"}
        )
        calibrate(model, data, backend())
        return simulate(model, data, backend(atol=1e-12 * length, rtol=1e-10)).states / length - 1

    np.testing.assert_allclose(prediction(1e6, 1e-3), prediction(1, 1), rtol=1e-6)
    assert np.abs(prediction(1, 1)).max() > 1e-4
