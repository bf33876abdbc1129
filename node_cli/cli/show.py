"""What the commands print in place of running: --help, --cfg and --info."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.object_type import ObjectType
from omegaconf import OmegaConf

from node_cli.cli.arguments import Arguments, Parser
from node_cli.config import yaml_text
from node_cli.config.compose import find_file, make_plan, sort_overrides
from node_cli.config.layers import GROUPS
from node_cli.config.loader import Loader
from node_cli.config.sources import BUILT_IN, EXPERIMENTS, ROOT, FolderSource, config_sources
from node_cli.config.stored import to_plain
from node_cli.diagnostic import bad_config, suggest

_EXAMPLES = """examples:
  {0} +experiment=orbit
  {0} my_model.yaml train.steps=200 solver=tsit5
  {0} dataset=table dataset.path=measurements.csv
  {0} my_model.yaml seed=0,1,2 --multirun
  {0} resume=outputs/DATE/TIME
  {0} my_model.yaml --cfg job        (every key, with its value)
"""


def help_page(parser: Parser, arguments: Arguments) -> str:
    sources = config_sources(None, arguments.conf)
    root = yaml_text.read(BUILT_IN / f"{ROOT}.yaml").data["defaults"]
    first = {group: name for entry in root if isinstance(entry, dict) for group, name in entry.items()}
    groups = {group: ", ".join(dict.fromkeys([first[group], *_files(sources, group)])) for group in GROUPS}
    experiments = {name: _first_comment(path) for name, path in _files(sources, EXPERIMENTS).items()}
    sections = [
        parser.format_help(),
        _section("groups, chosen with GROUP=OPTION (the first is the default):", groups.items()),
        _section("experiments, chosen with +experiment=NAME:", experiments.items()),
        _EXAMPLES.format(parser.prog),
    ]
    return "\n".join(sections)


def hydra_help_page(arguments: Arguments) -> str:
    loader = Loader(config_sources(None, arguments.conf))
    groups = [f"hydra/{name}" for name in loader.repository.get_group_options("hydra", ObjectType.GROUP)]
    rows = [(group, ", ".join(loader.repository.get_group_options(group))) for group in groups]
    return _section("Hydra's groups, chosen with GROUP=OPTION (--cfg hydra shows their keys):", rows)


def config_text(arguments: Arguments) -> str:
    plan, flags = make_plan(arguments.file, arguments.overrides, arguments.conf), arguments.flags
    shown: Any = {}
    if flags.cfg != "job":
        shown["hydra"] = _hydra_node(plan.root.hydra, flags.resolve)
    if flags.cfg != "hydra":
        shown |= to_plain(plan.config)
    if flags.package in (None, "_global_"):
        return yaml_text.dump(shown)
    for part in flags.package.split("."):
        names = shown if isinstance(shown, dict) else {}
        if part not in names:
            raise bad_config(flags.package, f"There is no key '{part}' to show.", suggest(part, names))
        shown = shown[part]
    header = f"# @package {flags.package}\n" if isinstance(shown, dict | list) else ""
    return header + yaml_text.dump(shown).removesuffix("...\n")


def print_info(arguments: Arguments) -> None:
    """Hydra's own pages, on the files that were chosen, and then our composed config."""
    plan = make_plan(arguments.file, arguments.overrides, arguments.conf)
    loader = Loader(config_sources(find_file(arguments.file), arguments.conf))
    chosen = loader.arguments(sort_overrides(loader, arguments.overrides)[0])
    files = ["searchpath", "defaults-tree", "defaults"]
    topics = {"all": ["plugins", *files], "config": files}
    log = logging.getLogger()
    handlers, level = log.handlers, log.level
    try:
        for topic in topics.get(arguments.flags.info, [arguments.flags.info]):
            log.handlers = []  # Hydra prints through the log, and adds a handler each time.
            Hydra(plan.root.hydra.job.name, loader).show_info(topic, ROOT, chosen)
    finally:
        log.handlers = handlers
        log.setLevel(level)
    if arguments.flags.info in topics:
        print("\n" + yaml_text.dump(to_plain(plan.config)), end="")


def _hydra_node(node: Any, resolve: bool) -> Any:
    node.job.num = 0  # What a sweep's folder names refer to.
    data: Any = OmegaConf.to_container(node, resolve=resolve, enum_to_str=True)
    return {key: value for key, value in data.items() if key not in ("help", "hydra_help")}


def _files(sources: list[FolderSource], group: str) -> dict[str, Path]:
    found = {
        name: path
        for source in reversed(sources)
        if source.is_group(group)
        for name in source.list(group, ObjectType.CONFIG)
        if (path := source.find(f"{group}/{name}"))
    }
    return dict(sorted(found.items()))


def _first_comment(path: Path) -> str:
    lines = (line.strip() for line in path.read_text("utf-8-sig", "replace").splitlines())
    comments = (line.lstrip("# ") for line in lines if line.startswith("#"))
    return next((comment for comment in comments if comment and not comment.startswith("@")), "")


def _section(title: str, rows: Iterable[tuple[str, str]]) -> str:
    rows = [(name, text) for name, text in rows]
    width = max((len(name) for name, _ in rows), default=0)
    return "\n".join([title, *(f"  {name:<{width}}  {text}".rstrip() for name, text in rows), ""])
