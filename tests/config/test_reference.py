"""docs/config.md agrees with the config dataclasses."""

import dataclasses
import re
from pathlib import Path
from typing import get_args

import yaml

from node_cli.config import hints
from node_cli.config.compose import compose_config
from node_cli.config.schema import Config
from node_cli.config.yaml_text import join
from node_cli.data.config import ImageConfig, ScenariosConfig, TableConfig

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "config.md").read_text(encoding="utf-8")
ON_THE_DATA_PAGE = (TableConfig, ScenariosConfig, ImageConfig)


def keys_of(hint, key=""):
    """Each key under this one, with its default as plain data."""
    for each in hints.members(hint):
        if dataclasses.is_dataclass(each) and each not in ON_THE_DATA_PAGE:
            for name, child in hints.field_hints(each).items():
                default = hints.defaults(each).get(name)
                if name != hints.KIND and (key or not isinstance(default, dict)):
                    yield join(key, name), None if default in ([], {}) else default
                yield from keys_of(child, join(key, name))
        elif hints.member(each, dict):
            yield from keys_of(get_args(each)[1], f"{key}.NAME")
        elif hints.member(each, list):
            yield from keys_of(get_args(each)[0], f"{key}.N")


def test_the_reference_has_every_key_with_its_default_and_no_other():
    rows = re.findall(r"^\| (`.*?`) \|([^|]*)\|", PAGE.partition("\n## Keys\n")[2], re.MULTILINE)
    documented = [
        (key, yaml.safe_load(default.strip(" `")))
        for keys, default in rows
        for key in re.findall("`(.+?)`", keys)
    ]
    actual = list(keys_of(Config))
    assert [each for each in actual if each not in documented] == []
    assert [each for each in documented if each not in actual] == []


def test_the_data_page_names_every_key_of_its_datasets():
    page = (DOCS / "data.md").read_text(encoding="utf-8")
    names = {name for schema in ON_THE_DATA_PAGE for name in hints.field_hints(schema)} - {hints.KIND}
    assert [name for name in names if not re.search(rf"`(dataset\.)?{name}\b", page)] == []


def test_the_pages_files_compose(write):
    experiment, option, _ = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    write(option, "cwd/conf/model/wide.yaml")
    assert compose_config(write(experiment)).model.equations == {"x": "-k*x"}
    assert compose_config(write(experiment), ["model=wide"]).model.hidden == [128, 128]
