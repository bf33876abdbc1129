"""writes-to-input, for a module whose loss changes one of its own parameters."""

from torch import Tensor

from node_cli.diagnostic import Code, Diagnostic, summarised
from node_cli.models.model import Model


def parameter_values(model: Model) -> dict[str, Tensor]:
    """Copies, for `written_parameters`. Only a module's own loss is looked at."""
    named = model.module.named_parameters() if model.own_loss else ()
    return {name: tensor.detach().clone() for name, tensor in named}


def written_parameters(model: Model, before: dict[str, Tensor]) -> Diagnostic | None:
    now = dict(model.module.named_parameters())
    names = [name for name, old in before.items() if not old.nan_to_num().equal(now[name].nan_to_num())]
    if not names:
        return None
    message = (
        f"The module's loss changes {summarised(names)} in place. A trained parameter loses such a change, "
        "and a frozen one's is not undone when a step is repeated."
    )
    fix = "Keep that state in a buffer. For a bound, compute with a clamped or transformed copy."
    return Diagnostic(Code.WRITES_TO_INPUT, message, fix, "warning", key="model", tensor=names[0])
