"""`model=module` with `dataset=custom`, against plain PyTorch loops and closed forms."""

import gzip
import importlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import node_cli
from benchmarks.ranks import loopback_environment, torchrun
from node_cli.cli import check
from node_cli.report.page import write_report
from node_cli.runs.checkpoint import read_checkpoint
from tests.runs import own_modules
from tests.runs.problems import findings_of

EXPERIMENT = """
defaults:
  - override /model: module
  - override /dataset: custom
model: {_target_: own_modules.Decay}
dataset: {_target_: own_modules.Pairs}
solver: {step: 0.25}
"""
X = np.linspace(0.5, 2, 11, dtype=np.float32).astype(float)
MIXED = ("model._target_=own_modules.Mixed", "solver=rk4", "optimizer=adamw")
NOISY = (*MIXED, "model.noise=0.2", "dataset.jitter=0.05", "dataset.validation=0.2", "train.batch_size=4")
slow = pytest.mark.exhaustive


@pytest.fixture
def file(tmp_path):
    (folder := tmp_path / "source").mkdir()
    shutil.copy(own_modules.__file__, folder)
    (folder / "job.yaml").write_text(EXPERIMENT)
    return folder / "job.yaml"


def line_of(mark):
    lines = Path(own_modules.__file__).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# {mark}"))


def log_of(result):
    return pd.read_csv(Path(result.folder, "loss.csv")).drop(columns="seconds")


def tensors(result, name="last"):
    return read_checkpoint(Path(result.folder), name)[0]["model"]["tensors"]


def places(folder, code):
    return [(Path(x["file"] or "").name, x["line"]) for x in findings_of(Path(folder)) if x["code"] == code]


@pytest.mark.parametrize("form", ["tensor", "mapping"])
def test_the_loss_metrics_and_gradient_are_means_over_items_however_they_are_batched(file, train, form):
    settings = ("train.steps=0", "train.batch_size=4", "dataset.test={count: 5, shift: 1}")
    result = train(file, "run", f"dataset.form={form}", *settings)
    gap = np.exp(-0.3) - np.exp(-0.7)
    assert result.metrics["train"] == pytest.approx({"loss": gap**2 * (X**2).mean(), "size": 1.25}, rel=1e-6)
    assert (result.metrics["test"]["size"], result.metrics["validation"]) == (2.25, None)
    assert result.parameters["k"]["gradient"] == pytest.approx(
        -2 * gap * np.exp(-0.3) * (X**2).mean(), rel=1e-6
    )


def test_steps_are_those_of_a_plain_loop_with_frozen_tied_and_idle_parameters(file, train):
    start = tensors(train(file, "start", *MIXED, "train.steps=0"))
    result = train(file, "run", *MIXED, "train.steps=8", "optimizer.weight_decay=0.5", "optimizer.clip=0.2")
    module, data = own_modules.Mixed().double(), own_modules.Pairs()
    module.load_state_dict(start)
    optimizer, losses = torch.optim.AdamW(module.parameters(), lr=0.01, weight_decay=0.5), []
    with pytest.MonkeyPatch.context() as patch:
        settings = {"method": "rk4", "options": {"step_size": 0.25, "engine": "torchdiffeq"}}
        patch.setattr(own_modules, "odeint", lambda *given: node_cli.odeint(*given, **settings))
        for _ in range(8):
            optimizer.zero_grad()
            losses.append(module.loss((data.x.double(), data.x.double() * np.exp(-0.7)))["loss"])
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 0.2)
            optimizer.step()
    np.testing.assert_allclose(log_of(result)["loss"], [each.item() for each in losses], rtol=1e-9)
    torch.testing.assert_close(tensors(result), dict(module.state_dict()), rtol=1e-7, atol=1e-9)
    (unused,) = findings_of(Path(result.folder))
    assert unused["severity"] == "advice" and "unused.weight" in unused["message"]


@pytest.mark.parametrize("more", [(), pytest.param(("train.starts=2",), marks=slow)])
def test_a_resume_in_the_middle_of_a_step_is_exact(file, train, resume, evaluations, more):
    whole = train(file, "whole", *NOISY, "train.steps=24", *more)
    evaluations.after(17)
    assert train(file, "parts", *NOISY, "train.steps=24", *more).status == "interrupted"
    parts = resume("parts")
    pd.testing.assert_frame_equal(log_of(parts), log_of(whole), check_exact=True)
    for name in ("last", "best"):
        torch.testing.assert_close(tensors(parts, name), tensors(whole, name), rtol=0, atol=0)
    assert parts.metrics == whole.metrics
    assert log_of(whole)["training"].eq(1).all() and log_of(whole)["validation_training"].dropna().eq(0).all()


def test_the_best_weights_come_back_with_their_own_buffers_and_the_jobs_solver(file, train, tmp_path):
    held_out = "dataset.validation={count: 5, rate: 1.5}"
    result = train(file, "run", *MIXED, "train.steps=12", "optimizer.lr=0.1", "solver.step=1", held_out)
    log = log_of(result)
    best = log["validation_loss"].idxmin()
    assert result.validation_loss == pytest.approx(log["validation_loss"][best], rel=1e-14)
    shutil.rmtree(file.parent)
    module = node_cli.load(shutil.move(result.folder, tmp_path / "moved")).module
    assert (module.training, module.steps, module.norm.num_batches_tracked) == (False, best, best)
    x = own_modules.Pairs(5).x.double()
    assert module.loss((x, x * np.exp(-1.5)))["loss"].item() == pytest.approx(
        result.validation_loss, rel=1e-12
    )


@pytest.mark.parametrize(
    ("overrides", "factor", "engine"),
    [
        (["solver=euler", "solver.step=0.5"], 0.85**2, "native"),
        (["solver=heun", "solver.step=null", "sensitivity=adjoint"], 0.745, "native"),
        (["solver=euler", "solver.step=0.5", "engine=torch"], 0.85**2, "torchdiffeq"),
        (["solver=heun", "solver.step=0.5", "model.method=euler"], 0.85**2, "native"),
        (["solver=euler", "model.options={step_size: 1}"], 0.7, "native"),
        (["solver=bosh3", "solver.rtol=0.1", "model.rtol=1e-7"], np.exp(-0.3), "native"),
    ],
)
def test_solves_take_the_jobs_settings_unless_the_call_has_its_own(file, train, overrides, factor, engine):
    result = train(file, "run", "train.steps=0", *overrides)
    assert result.loss == pytest.approx((factor - np.exp(-0.7)) ** 2 * (X**2).mean(), rel=1e-5)
    assert (result.engine, findings_of(Path(result.folder))) == (engine, [])


@pytest.mark.parametrize(
    ("fault", "code", "status", "more"),
    [
        ("branch", "engine-fallback", "completed", []),
        ("nan", "non-finite", "completed", []),
        ("nan slope", "non-finite", "failed", []),
        ("nan in field", "non-finite", "failed", []),
        pytest.param("blow-up", "solver-failed", "failed", [], marks=slow),
        ("detached", "no-gradient", "completed", []),
        ("broadcast", "broadcast-loss", "completed", []),
        ("float64", "unsupported-dtype", "completed", ["dtype=float32"]),
        ("cpu", "device-mismatch", "failed", ["device=cuda", "device.rehearse=true"]),
    ],
)
def test_a_fault_is_named_at_the_users_line(file, train, fault, code, status, more):
    result = train(file, "run", f"model.fault={fault}", "train.steps=5", "solver.rtol=1e-3", *more)
    assert (result.status, places(result.folder, code)) == (status, [("own_modules.py", line_of(fault))])


def test_a_loss_that_writes_to_a_parameter_is_in_doubt(file, train):
    assert train(file, "run", "model.fault=clamp", "train.steps=1").doubts == ["writes-to-input"]


def test_a_tensor_that_keeps_an_old_graph_is_named(file, train):
    with pytest.raises(node_cli.DiagnosticError, match=r"self\.gain"):
        train(file, "run", "model.fault=kept graph", "train.steps=3")


def test_a_metric_that_is_no_mean_is_named(file, train):
    result = train(file, "run", "model.fault=maximum", "train.steps=1", "train.batch_size=4")
    (found,) = (each for each in findings_of(result.folder) if each["code"] == "batch-metric")
    assert "worst" in found["message"] and "bias" not in found["message"]


def test_a_nan_in_the_data_is_named_by_its_item(file, train):
    assert "Item 7 of Pairs" in train(file, "run", "dataset.nan_at=7", "train.batch_size=2").reason


@slow
@pytest.mark.parametrize(
    ("device", "fault", "code"),
    [
        *((device, "", None) for device in ("cpu", "cuda", "mps")),
        ("cuda", "needs the solution", None),
        ("cuda", "cpu", "device-mismatch"),
        ("mps", "float64", "unsupported-dtype"),
        ("cpu", "nan slope", "non-finite"),
        ("cpu", "detached", "no-gradient"),
    ],
)
def test_node_check_finds_the_fault_and_nothing_else(file, tmp_path, device, fault, code):
    more = [f"model.fault={fault}"] if fault else []
    status = check.main([str(file), f"device={device}", *more, f"hydra.run.dir={tmp_path / 'run'}"])
    found = [(x["code"], x["line"]) for x in findings_of(tmp_path / "run") if x["severity"] != "advice"]
    assert (status, found) == ((1, [(code, line_of(fault))]) if code else (0, []))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("optimizer=lm", "a module's own loss has none"),
        ("loss=mae", "has a loss of its own"),
        ("train.segment=4", "no segments"),
        ("sensitivity=forward", "no forward sensitivities"),
        ("dataset=spiral", "Use dataset=custom"),
        ("model=mlp", "Use model=module"),
        ("model._target_=torch.nn.Tanh", r"no method loss\(batch\)"),
        ("model.fault=vector", r"shape \[11, 1\]"),
        ("model.fault=no loss", "no 'loss', only: cost"),
        ("model.fault=clash", "metric 'step'"),
        ("model.fault=none", "NoneType"),
        ("dataset._target_=own_modules.Stream", "IterableDataset"),
        ("dataset.form=ragged", "collate_fn"),
        ("dataset.validation=1.5", "less than 1"),
        ("dataset.test={cuont: 3}", "Did you mean 'count'"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_fix(file, train, override, words):
    with pytest.raises(node_cli.DiagnosticError, match=words):
        train(file, "run", override)


@slow
def test_the_report_has_the_modules_plot_and_other_commands_point_to_load(file, train, monkeypatch, capsys):
    monkeypatch.setattr("node_cli.runner.train.run.write_report", write_report)
    run = Path(train(file, "run", "optimizer=lbfgs", "dataset.validation=0.2", "dataset.test=0.3").folder)
    assert "Its &lt;own&gt; caption." in (run / "report.html").read_text()
    assert {path.stem for path in (run / "plots").iterdir()} == {"learned", "loss", "loss-metrics"}
    predicted = pd.read_csv(run / "predictions.csv")
    assert predicted["split"].value_counts().to_dict() == {"train": 6, "validation": 2, "test": 3}
    np.testing.assert_allclose(predicted["y[0]"], X[predicted["t"]] * np.exp(-0.7), rtol=1e-5)
    out = f"--out={run / 'out.yaml'}"
    for command, more in {
        "predict": [],
        "export": ["--format=c", out],
        "distill": [out],
        "profile": [],
    }.items():
        assert importlib.import_module(f"node_cli.cli.{command}").main([str(run), *more]) == 2
        assert "node_cli.load" in capsys.readouterr().err


@slow
def test_a_plot_that_raises_costs_the_run_nothing(file, train, monkeypatch):
    monkeypatch.setattr("node_cli.runner.train.run.write_report", write_report)
    result = train(file, "run", "model.fault=plot", "train.steps=1", "train.strict=true")
    assert (result.exit_status, len(places(result.folder, "user-exception"))) == (0, 1)


def test_a_lazy_layer_and_a_loss_that_needs_autograd_train_and_load(file, train):
    result = train(
        file, "run", "model._target_=own_modules.Slope", "optimizer=lbfgs", "dataset.validation=0.2"
    )
    assert node_cli.load(result.folder).module.layer.weight.item() == pytest.approx(2)


def test_a_resume_refuses_other_items(file, train, resume, monkeypatch):
    train(file, "run", "train.steps=1")
    monkeypatch.setattr(np, "exp", np.exp2)
    with pytest.raises(node_cli.DiagnosticError, match="items has changed"):
        resume("run", "train.steps=2")


@slow
def test_two_ranks_take_one_processs_steps_and_resume_exactly(file, train, tmp_path):
    plain = [*MIXED, "model.norm=false", "train.batch_size=4", "dataset.validation=0.2", "train.steps=12"]
    runs = {
        "plain": plain,
        "whole": [*NOISY, "train.steps=12"],
        "parts": [*NOISY, "train.steps=5"],
        "nan": ["dataset.nan_at=7", "train.steps=2"],
    }
    jobs = {name: [str(file), [*each, f"hydra.run.dir={tmp_path / name}"]] for name, each in runs.items()}
    jobs["resumed"] = [None, [f"resume={tmp_path / 'parts'}", "train.steps=12"]]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    command = [*torchrun(2), str(Path(__file__).with_name("rank_jobs.py")), str(tmp_path / "jobs.json")]
    subprocess.run(command, env=loopback_environment(), check=True, timeout=200)
    logs = {name: pd.read_csv(tmp_path / name / "loss.csv").drop(columns="seconds") for name in runs}
    pd.testing.assert_frame_equal(logs["plain"], log_of(train(file, "alone", *plain)), rtol=1e-9)
    pd.testing.assert_frame_equal(logs["parts"], logs["whole"], check_exact=True)
    assert "Item 7" in json.loads((tmp_path / "nan.0.json").read_text())[1]


@slow
def test_the_mnist_example_learns_made_up_files_of_that_format(train, tmp_path):
    random = np.random.default_rng(0)
    for part, count, suffix in (("train", 200, ".gz"), ("t10k", 50, "")):
        labels, images = np.arange(count) % 10, random.integers(0, 50, (count, 28, 28))
        images[np.arange(count), 2 * labels + 4] = 255
        for name, values in (("images-idx3", images), ("labels-idx1", labels)):
            content = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            content += values.astype(np.uint8).tobytes()
            (tmp_path / f"{part}-{name}-ubyte{suffix}").write_bytes(
                gzip.compress(content) if suffix else content
            )
    example = Path(__file__).parents[2] / "examples" / "images" / "mnist.yaml"
    result = train(example, "run", f"dataset.path={tmp_path}", "train.steps=40", "train.batch_size=20")
    assert (result.engine, result.metrics["test"]["accuracy"]) == ("native", 1)


@slow
def test_the_manuals_example_learns(train, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "modules.md").read_text()
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    assert train(tmp_path / "net.yaml", "run", "train.steps=300").metrics["test"]["accuracy"] > 0.9
