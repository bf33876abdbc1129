"""The command line of node-train and node-check. Flags, the file and overrides may come in any order."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from node_cli.cli.shells import SHELLS
from node_cli.diagnostic import bad_config, closest_match, suggest

_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


@dataclass(frozen=True)
class Arguments:
    file: str | None
    overrides: list[str]
    conf: list[Path]
    flags: argparse.Namespace


class Parser(argparse.ArgumentParser):
    def __init__(self, program: str, description: str) -> None:
        usage = "%(prog)s [FILE.yaml] [key=value ...] [options]"
        super().__init__(program, usage, description, add_help=False, allow_abbrev=False)
        add = self.add_argument
        add("-h", "--help", action="store_true", help="show this page")
        add("--version", action="store_true", help="show the version")
        add("-m", "--multirun", action="store_true", help="run a job for each value, as in seed=0,1,2")
        add("-c", "--cfg", choices=("job", "hydra", "all"), help="show the config, and run nothing")
        add("-p", "--package", metavar="KEY", help="with --cfg, show only this part")
        add("--resolve", action="store_true", help="with --cfg, resolve Hydra's own interpolations too")
        add("-cd", "--config-dir", metavar="DIR", action="append", default=[], help="search DIR like conf/")
        add("-i", "--info", nargs="?", const="all", choices=_INFO, metavar="TOPIC", help=", ".join(_INFO))
        add("--hydra-help", action="store_true", help="list Hydra's own groups, such as its launchers")
        add(
            "-sc",
            "--shell-completion",
            choices=SHELLS,
            type=lambda text: text.removeprefix("install="),  # As Hydra has it.
            metavar="SHELL",
            help=f"print the script that completes every command: {', '.join(SHELLS)}",
        )
        add("-r", "--run", action="store_true", help="run one job (the default)")

    def error(self, message: str) -> NoReturn:
        raise bad_config(None, f"{message[0].upper()}{message[1:]}.", f"See {self.prog} --help.")

    def read(self, argv: Sequence[str]) -> Arguments:
        flags, tokens = self.parse_known_args(argv)
        tokens = [token for token in tokens if token != "--"]
        for token in tokens:
            if token.startswith("-"):
                raise bad_config(None, f"There is no option {token}.", self._suggest_flag(token))
        files = [token for token in tokens if _is_file(token)]
        if len(files) > 1:
            fix = "Give one file, and write each override as key=value with no space around =."
            raise bad_config(None, f"Both '{files[0]}' and '{files[1]}' are read as FILE.yaml.", fix)
        for folder in flags.config_dir:
            if not Path(folder).is_dir():
                raise bad_config(None, f"--config-dir {folder} is not a folder.", "Check the path.")
        overrides = [token for token in tokens if token not in files]
        return Arguments(next(iter(files), None), overrides, [*map(Path, flags.config_dir)], flags)

    def _suggest_flag(self, token: str) -> str:
        name, _, value = token.partition("=")
        if name in ("--config-name", "-cn", "--config-path", "-cp"):
            return f"The root config is fixed. Name your own file directly: {self.prog} FILE.yaml"
        flags = [flag for flag in self._option_string_actions if flag.startswith("--")]
        if closest_match(name, flags):
            return suggest(name, flags)
        return f"A key takes no dashes: {name.lstrip('-')}={value or 'VALUE'}. See {self.prog} --help."


def _is_file(token: str) -> bool:
    if "=" in token:  # A folder's name may hold one, as in lr=0.1/model.yaml.
        return token.endswith((".yaml", ".yml")) and Path(token).is_file()
    return not token.startswith(("~", "+")) or "/" in token
