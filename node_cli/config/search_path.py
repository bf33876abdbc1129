"""hydra.searchpath: further folders and packages of options, named by an experiment or an override."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.importlib_resources_config_source import ImportlibResourcesConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from node_cli.config.overrides import COMMAND_LINE, Override, read_value
from node_cli.config.yaml_text import Document
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError

KEY = "hydra.searchpath"
Place = tuple[str, int]


def written_in(document: Document) -> Any:
    section = document.data.get("hydra")
    return section.get("searchpath") if isinstance(section, dict) else None


def entries(files: Sequence[Document], overrides: Sequence[Override]) -> list[str]:
    """As Hydra's URLs. An override replaces what the files say."""
    if typed := [each for each in overrides if each.key == KEY]:
        return _urls(read_value(typed[-1].text or "[]", list[str], KEY), Path.cwd(), COMMAND_LINE)
    return [
        url
        for file in files
        if (written := written_in(file)) is not None
        for url in _urls(
            written, file.path.parent if file.path else Path.cwd(), file.places.get(KEY, ("", 0))
        )
    ]


def extended(urls: Sequence[str]) -> ConfigSearchPath:
    """Hydra's own path, whose schemas must stay last."""
    path = create_config_search_path(None)
    schemas = path.get_path().pop()
    for url in urls:
        path.append(KEY, url)
    path.append(schemas.provider, schemas.path)
    return path


def _urls(written: Any, folder: Path, place: Place) -> list[str]:
    if not isinstance(written, list) or not all(isinstance(each, str) for each in written):
        raise _error(f"{KEY} is a list of folders.", "Write it as [options, pkg://lab.conf].", place)
    try:
        texts = list(OmegaConf.create(written))
    except OmegaConfBaseException as error:
        fix = "It is read before any other key, so only ${oc.env:NAME} can stand in it."
        raise _error(f"{str(error).splitlines()[0]}.", fix, place) from None
    return [_url(str(text), folder, place) for text in texts]


def _url(text: str, folder: Path, place: Place) -> str:
    if text.startswith("pkg://"):
        if not ImportlibResourcesConfigSource(KEY, text).available():
            raise _error(f"There is no package at {text}.", "Install it, or name its folder.", place)
        return text
    name = Path(text.removeprefix("file://")).expanduser()
    # By Hydra's convention it starts at the working directory, so try that too.
    if found := next((each for each in (folder / name, Path.cwd() / name) if each.is_dir()), None):
        return f"file://{found.resolve()}"
    fix = "A path in a file starts beside that file; one that is typed, in the working directory."
    raise _error(f"There is no folder {folder / name}.", fix, place)


def _error(message: str, fix: str, place: Place) -> DiagnosticError:
    file, line = place
    return DiagnosticError(
        Diagnostic(Code.BAD_CONFIG, message, fix, file=file or None, line=line or None, key=KEY)
    )
