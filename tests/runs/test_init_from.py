from pathlib import Path

import pytest

import node_cli
from node_cli.diagnostic import Code, DiagnosticError
from node_cli.runs.checkpoint import read_checkpoint
from tests.runs import problems


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("node_cli.runner.train.run.write_report", lambda view: None)
        overrides = [f"hydra.run.dir={folder / 'run'}", "optimizer=lm", "train.steps=5"]
        return node_cli.train(problems.spring(folder), overrides)


@pytest.fixture
def start(source, train):
    return lambda file, *more: train(file, "new", f"train.init_from={source.folder}", "train.steps=0", *more)


def values(result):
    return {name: each["value"] for name, each in result.parameters.items()}


def test_a_new_run_starts_where_the_other_ended_whatever_its_seed(source, spring, start):
    new = start(spring, "seed=3")
    assert (new.loss, values(new)) == (source.loss, values(source))


def test_names_and_ids_are_matched_not_places(source, start, tmp_path, capsys):
    model = problems.SPRING.replace(
        "    k: {init: 3.0, min: 0.5, max: 9.0}", "    b: {init: 0.25}\n    k: {init: 1, max: 2}"
    )
    file = problems.spring(tmp_path / "other", model=model.replace("-k*x", "-k*x - b*v"))
    data = file.with_name("measured.csv")
    data.write_text(data.read_text().replace("s0", "fresh").replace("s1", "s0").replace(",1.", ",3."))
    old, new = values(source), values(start(file))
    mean = sum(old[f"v0[s{i}]"] for i in range(5)) / 5
    assert (new["b"], new["k"], new["v0[s0]"], new["v0[s4]"]) == (0.25, 2, old["v0[s0]"], old["v0[s4]"])
    assert new["v0[fresh]"] == pytest.approx(mean)
    theirs, mine = (
        read_checkpoint(run, "best")[0]["model"]["tensors"] for run in (Path(source.folder), tmp_path / "new")
    )
    assert all(mine[name].equal(theirs[name]) for name in mine if name.startswith("networks"))
    said = capsys.readouterr().out
    for line in ("network drag, k, v0.", "new bounds: k.", "trajectories: v0[fresh].", "as configured: b."):
        assert line in said


def test_a_parameter_that_is_now_shared_starts_from_its_mean(source, spring, start):
    new = values(start(spring, "model.parameters.v0.per_trajectory=false"))
    assert new["v0"] == pytest.approx(sum(values(source)[f"v0[s{i}]"] for i in range(5)) / 5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "model.networks.drag.hidden=[4]",
            r"network drag has layers of \[1, 3, 1\] in .*, but \[1, 4, 1\] here",
        ),
        ("model.networks.drag.activation=relu", "network drag has the activation tanh"),
    ],
)
def test_a_network_that_does_not_fit_is_refused_by_name(override, message, spring, start):
    with pytest.raises(DiagnosticError, match=message):
        start(spring, override, "engine=torch")


def test_a_run_with_nothing_in_common_is_refused(start, tmp_path):
    model = "model:\n  states: {x: null}\n  parameters: {r: {init: 1}}\n  equations: {x: -r*x}\n"
    with pytest.raises(DiagnosticError, match="no parameter or network with the name") as error:
        start(problems.spring(tmp_path / "other", model=model), "engine=torch")
    assert error.value.diagnostic.fix == "It has: k, v0, network drag."


def test_a_folder_without_a_checkpoint_is_refused(spring, train):
    with pytest.raises(DiagnosticError) as error:
        train(spring, "new", f"train.init_from={spring.parent}")
    assert error.value.diagnostic.code in (Code.BAD_RUN, Code.BAD_CONFIG)
    assert error.value.diagnostic.key == "train.init_from"


LAYER = """
import torch


class Field(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, t, y):
        return super().forward(y)
"""


def test_a_users_module_takes_its_tensors_by_name(train, tmp_path):
    file = problems.custom(tmp_path / "own", LAYER)
    first = train(file, "first", "optimizer=adam", "train.steps=3", "engine=torch")
    second = train(
        file, "second", f"train.init_from={first.folder}", "train.steps=0", "engine=torch", "seed=1"
    )
    assert second.loss == first.loss
