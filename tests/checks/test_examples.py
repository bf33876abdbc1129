"""Each broken example, run by the command in its own comment."""

import re

import pytest

from node_cli.checks.render import render
from node_cli.cli import check
from tests.checks.jobs import BROKEN, source
from tests.sampling import all_but

EXPECTED = {
    "blow_up": (1, [("solver-failed", None)]),
    "cpu_tensor": (1, [("device-mismatch", "* self.scale"), ("device-mismatch", "rates + push")]),
    "detached": (1, [("no-gradient", "self.damping.detach()")]),
    "float64_on_mps": (1, [("unsupported-dtype", "y.double()")]),
    "host_sync": (0, [("host-sync", "t.item()")]),
    "typo": (1, [("user-exception", "self.stifness")]),
    "van_der_pol": (1, [("solver-failed", None), ("stiff", None)]),
    "wrong_backward": (1, [("wrong-gradient", "return gradient * x**2")]),
    "zero_speed": (1, [("non-finite", "speed: sqrt(2*energy)")]),
}
SLOW = [
    BROKEN / f"{name}.yaml"
    for name in ("cpu_tensor", "detached", "float64_on_mps", "host_sync", "wrong_backward")
]


@pytest.mark.parametrize("file", all_but(sorted(BROKEN.glob("*.yaml")), *SLOW), ids=lambda file: file.stem)
def test_a_broken_example_shows_its_fault_briefly_at_its_line(bench, file, capsys):
    command, overrides = re.search(rf"node-(\w+) examples/broken/{file.name}(.*)", file.read_text()).groups()
    outcome = getattr(bench, command)(file, *overrides.split(), "solver.rtol=1e-3")
    status, expected = EXPECTED[file.stem]
    assert (outcome.status, outcome.codes) == (status, [code for code, _ in expected])
    for finding, (_, text) in zip(outcome.findings, expected, strict=True):
        assert text is None or text in source(finding)
        assert len(render(finding).splitlines()) <= 12
    assert "Traceback" not in "".join(capsys.readouterr())


def test_the_command_exits_with_1_on_an_error_finding(tmp_path):
    assert check.main([str(BROKEN / "typo.yaml"), f"hydra.run.dir={tmp_path / 'run'}"]) == 1
    assert "self.stifness" in (tmp_path / "run" / "diagnostics.md").read_text()
