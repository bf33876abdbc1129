"""The README and the tutorial are true: their commands run, and their files are the real ones."""

import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.sampling import all_but

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WALKED = [ROOT / "README.md", ROOT / "docs" / "tutorial.md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    """Each command, with the output that the page shows for it."""
    parts = (part for block in blocks(page, "console") for part in block.split("$ ")[1:])
    return [(shlex.split(line), shown) for line, _, shown in (part.partition("\n") for part in parts)]


@pytest.mark.parametrize("page", all_but(WALKED, ROOT / "docs/tutorial.md"), ids=lambda page: page.name)
def test_the_commands_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    assert commands(page)
    for (program, *arguments), shown in commands(page):
        status = importlib.import_module(f"node_cli.cli.{program.removeprefix('node-')}").main(arguments)
        printed = "".join(capsys.readouterr())
        assert status == shown.startswith("error"), printed
        assert shown in printed
        if program == "node-distill":
            linear, cubic = map(float, re.search(r"force\[0\] = (\S+)\*x - (\S+)\*x\^3\n", printed).groups())
            assert (linear, cubic) == pytest.approx((-4, 1.5), rel=0.01)


@pytest.mark.parametrize("page", WALKED, ids=lambda page: page.name)
def test_the_experiment_files_shown_are_those_in_examples(page):
    assert blocks(page, "yaml")
    for block in blocks(page, "yaml"):
        name, _, text = block.partition("\n")
        assert (ROOT / name.removeprefix("# ")).read_text() == text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = [target.partition("#")[0] for target in re.findall(r"\]\(([^):]+)\)", prose)]
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
