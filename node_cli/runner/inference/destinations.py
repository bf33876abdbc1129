"""Where the commands that read a run may write."""

from collections.abc import Iterable
from pathlib import Path

from node_cli.config.schema import Config
from node_cli.diagnostic import bad_config
from node_cli.runs.files import write_failed, write_text

_OF_A_RUN = {".hydra", "checkpoints", "model", "plots", "tensorboard", "report.html", "train.log"}
_OF_A_RUN |= {"result.json", "diagnostics.json", "diagnostics.md", "profile.json"}
_OF_A_RUN |= {"data.csv", "events.csv", "loss.csv", "predictions.csv", "starts.csv"}


def refuse_run_files(path: Path, key: str) -> None:
    """Refuse to write over a file of any run folder, not only of the run being read."""
    target = path.resolve()
    for folder in target.parents:
        if (folder / ".hydra").is_dir() and target.relative_to(folder).parts[0].lower() in _OF_A_RUN:
            raise bad_config(key, f"{path} is one of a run's own files.", "Choose another name.")


def check_file(path: Path, key: str, read: Iterable[str | Path] = ()) -> None:
    """`read` are the files that the command or its run takes as input."""
    refuse_run_files(path, key)
    if path.is_dir():
        raise bad_config(key, f"{path} is a folder.", "Name a file.")
    if any(path.resolve() == Path(other).resolve() for other in read):
        raise bad_config(
            key, f"Writing {path} would overwrite a file that is in use.", "Choose another name."
        )


def write_file(path: Path, text: str) -> None:
    if not path.exists() or path.is_file():
        return write_text(path.resolve(), text)
    try:  # A pipe or a device must be written to, not replaced.
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise write_failed(path, error) from error
    return None


def data_files(config: Config) -> list[str]:
    """The paths that a run read its data from."""
    test = getattr(config.dataset, "test", None)
    paths = [getattr(config.dataset, "path", None), test.get("path") if isinstance(test, dict) else test]
    return [file for path in paths if path for file in ([path] if isinstance(path, str) else path)]
