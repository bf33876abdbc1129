"""What may follow on a command line. A shell runs this module at each Tab, so it never imports torch."""

import argparse
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from node_cli.cli.arguments import Arguments, Parser
from node_cli.cli.process import begin_command
from node_cli.cli.shells import COMMANDS, bash_replies, bash_words
from node_cli.diagnostic import DiagnosticError

_YAML = (".yaml", ".yml")
# The endings of the files that an argument takes, by its name in the help. A folder is always offered.
_FILES = {"RUN": (), "DIR": (), "FILE": ("",), "FILE.yaml": _YAML, "FILE.png": (".png",)}


def candidates(words: Sequence[str]) -> list[str]:
    """Whole words that begin as the last one does. The first is the command."""
    program, *before, word = words
    found = _following(_parser(Path(program).name), before, word)
    return sorted({each for each in found if each.startswith(word) and each.isprintable()})


def _parser(program: str) -> argparse.ArgumentParser:
    if COMMANDS[program] in ("train", "check"):
        return Parser(program, "")
    parser: argparse.ArgumentParser = import_module(f"node_cli.cli.{COMMANDS[program]}").make_parser()
    return parser


def _following(parser: argparse.ArgumentParser, before: list[str], word: str) -> Iterable[str]:
    flags = {flag: action for action in parser._actions for flag in action.option_strings}
    flag, equals, value = word.partition("=")
    if equals and flag in flags:
        return (f"{flag}={each}" for each in _values(flags[flag], value))
    if word.startswith("-"):
        return (each for each in flags if each.startswith("--"))
    pending = flags.get(before[-1]) if before else None
    if pending and pending.nargs != 0 and pending.dest != "package":
        return _values(pending, word)
    if not isinstance(parser, Parser):
        return (
            each for action in parser._actions if not action.option_strings for each in _values(action, word)
        )
    if pending and pending.nargs != 0:
        return (each.removesuffix("=") for each in _overrides(_read(parser, before[:-1]), word))
    arguments = _read(parser, before)
    files = _paths(word, _YAML) if arguments.file is None else ()
    return [*files, *_overrides(arguments, word)]


def _values(action: argparse.Action, text: str) -> Iterable[str]:
    if action.choices:
        return map(str, action.choices)
    return _paths(text, _FILES[str(action.metavar)]) if action.metavar in _FILES else ()


def _read(parser: Parser, words: list[str]) -> Arguments:
    """As much of the line as makes sense."""
    for end in range(len(words), 0, -1):
        with suppress(DiagnosticError):
            return parser.read(words[:end])
    return parser.read([])


def _overrides(arguments: Arguments, word: str) -> Iterator[str]:
    from node_cli.config.outline import Outline

    outline = Outline(arguments.file, arguments.overrides, arguments.conf)
    bare = word.lstrip("+~")
    key, equals, text = bare.partition("=")
    if not equals:
        prefix = word[: len(word) - len(bare)]
        yield "+experiment="
        yield from (prefix + each.removesuffix("=" * (prefix == "~")) for each in outline.keys(key))
        return
    value = text.rpartition(",")[2]  # A sweep lists several.
    endings = outline.files(key)
    values = outline.values(key) if endings is None else _paths(value, endings)
    yield from (word[: len(word) - len(value)] + each for each in values)


def _paths(text: str, endings: tuple[str, ...]) -> Iterator[str]:
    folder, slash, start = text.rpartition("/")
    with suppress(OSError), os.scandir(os.path.expanduser(folder + slash or ".")) as entries:  # noqa: PTH111
        for entry in entries:
            shown = start.startswith(".") or not entry.name.startswith(".")
            if shown and (entry.is_dir() or entry.name.endswith(endings)):
                yield folder + slash + entry.name + "/" * entry.is_dir()


def main(shell: str, *words: str) -> None:
    """Bash gives the line and the part that it will replace, and the others give the words."""
    if shell == "bash":
        line, tail = words
        typed, quote = bash_words(line)
        replies = bash_replies(candidates(typed), typed[-1], tail, quote)
    else:
        replies = candidates(words)
    sys.stdout.writelines(f"{each}\n" for each in replies)


if __name__ == "__main__":
    begin_command()
    main(*sys.argv[1:])
