import pytest

from node_cli.config.compose import compose_job, make_plan
from node_cli.config.stored import read_job
from node_cli.runs.folder import release


@pytest.mark.parametrize(
    ("file", "overrides", "name"),
    [
        ("study/uptake.yaml", [], "uptake"),
        ("study/experiment.yaml", [], "study"),
        (None, ["+experiment=ball"], "ball"),
        (None, ["dataset=table", "dataset.path=some/hares.csv"], "mlp on hares"),
    ],
)
def test_a_job_is_named_after_its_experiment(tmp_path, file, overrides, name):
    if file:
        (file := tmp_path / file).parent.mkdir()
        file.write_text("seed: 1\n")
    assert make_plan(file, overrides).name == name


def test_the_name_is_kept_for_a_resume(tmp_path):
    release(compose_job(None, ["+experiment=ball", f"hydra.run.dir={tmp_path / 'run'}"]).folder)
    assert read_job(tmp_path / "run").name == make_plan(None, [f"resume={tmp_path / 'run'}"]).name == "ball"
