import signal

import pytest

import node_cli
from node_cli import interrupt
from node_cli.training.tasks.task import Task
from tests.runs import problems


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """They would take most of the time here."""
    monkeypatch.setattr("node_cli.runner.train.run.write_report", lambda view: None)


@pytest.fixture
def spring(tmp_path):
    return problems.spring(tmp_path / "spring")


@pytest.fixture
def train(tmp_path):
    def train(file, name, *overrides):
        return node_cli.train(file, [f"hydra.run.dir={tmp_path / name}", *overrides])

    return train


@pytest.fixture
def resume(tmp_path):
    return lambda name, *overrides: node_cli.train(None, [f"resume={tmp_path / name}", *overrides])


class Evaluations:
    """Counts the evaluations made while training, and acts after the one that a test names."""

    def __init__(self):
        self.count, self.training, self.limit, self.action = 0, False, None, None

    def after(self, count, action=None):
        self.count, self.limit, self.action = 0, count, action or self.stop

    def stop(self):
        signal.raise_signal(signal.SIGTERM)
        interrupt.poll()

    def happened(self):
        self.count += self.training
        if self.training and self.count == self.limit:
            self.limit = None
            self.action()


@pytest.fixture
def evaluations(monkeypatch):
    from node_cli.runner.train import run as train

    counter, penalised, take_steps = Evaluations(), Task._penalised, train.take_steps

    def counted(*arguments):
        counter.happened()
        return penalised(*arguments)

    def watched(*arguments):
        counter.training = True
        try:
            take_steps(*arguments)
        finally:
            counter.training = False

    monkeypatch.setattr(Task, "_penalised", counted)
    monkeypatch.setattr(train, "take_steps", watched)
    return counter
