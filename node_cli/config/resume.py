"""What `resume=RUN` may change."""

import re
from typing import Any

from node_cli.config.schema import Config
from node_cli.config.stored import to_plain
from node_cli.config.tree import leaves
from node_cli.diagnostic import bad_config

# The seed is here because it draws simulated data and the validation split.
_FIXED = ("model", "dataset", "seed")
_PATH = re.compile(r"dataset(\.test)?\.path(\.\d+)?")


def check_same_problem(old: Config, new: Config) -> None:
    before, after = _fixed_keys(old), _fixed_keys(new)
    changed = [key for key in after | before if before.get(key, "not set") != after.get(key, "not set")]
    if not changed:
        return
    key = changed[0]
    others = f" So would {len(changed) - 1} more." if len(changed) > 1 else ""
    message = (
        "A resumed run keeps its model, its data and its seed, but "
        f"{key} would change from {before.get(key, 'not set')} to {after.get(key, 'not set')}.{others}"
    )
    fix = f"Resume without that, or start a new run from these weights with train.init_from={new.resume}"
    raise bad_config(key, message, fix)


def _fixed_keys(config: Config) -> dict[str, Any]:
    data = to_plain(config)
    keys = dict(leaves({section: data[section] for section in _FIXED}))
    # A file may have moved. Its values are compared with the checkpoint's once it has been read.
    return {key: value for key, value in keys.items() if not _PATH.fullmatch(key) or value is None}
