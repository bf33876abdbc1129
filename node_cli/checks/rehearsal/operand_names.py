"""The name that the user's running code has for an operand."""

from collections.abc import Iterator
from itertools import islice
from types import FrameType

from torch import Tensor, nn

from node_cli.checks.rehearsal.tags import Origin, storage_of, tag_of
from node_cli.checks.stack import is_users, outward
from node_cli.checks.tensor_names import Held, held_by_globals, held_by_locals, held_by_module


def find_name(tensor: Tensor, frame: FrameType | None) -> Held | None:
    """What the code in `frame` calls this tensor, or the CPU tensor that it was computed from."""
    if frame is None:
        return None
    storage, tag = storage_of(tensor), tag_of(tensor)
    visible = list(_visible_from(frame))
    same = [held for held in visible if storage_of(held.tensor) is storage]
    related = [held for held in visible if isinstance(tag, Origin) and tag_of(held.tensor) is tag]
    # Prefer an attribute or a global: the fix belongs there, and a local is often only an alias.
    return min(same + related, key=lambda held: held.kind == "local", default=None)


def _visible_from(frame: FrameType) -> Iterator[Held]:
    callers = [frame, *islice(filter(is_users, outward(frame.f_back)), 3)]
    for caller in callers:
        if isinstance(module := caller.f_locals.get("self"), nn.Module):
            yield from held_by_module(module)
        yield from held_by_globals(caller.f_code, caller.f_globals)
    yield from held_by_locals(frame)
