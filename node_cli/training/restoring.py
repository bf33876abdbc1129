"""Puts a trainer back in a saved state, or as near to it as changed settings allow."""

import math
from typing import Any

from node_cli.diagnostic import Diagnostic
from node_cli.training.loop import Trainer
from node_cli.training.planner import Finish, Iterate, Route
from node_cli.training.position import Position


def restore(trainer: Trainer, state: dict[str, Any], same_loss: bool = True) -> list[str]:
    """Returns a note on each way in which the run does not simply carry on."""
    notes, fork, steps = [], state["fork"], trainer.config.steps
    same_variables = len(state["first"]) == trainer.variables.size
    unchanged = (
        same_loss and same_variables and _saved_route(trainer, state, len(state["stages"]) - 1) is not None
    )
    if (
        fork
        and unchanged
        and steps not in (None, state["steps"])
        and trainer.allowance(fork["position"]["start"]) > fork["position"]["start_step"]
    ):
        state = fork
        notes.append(
            f"Each start has more steps now, so start {fork['position']['start'] + 1} goes on first."
        )
    trainer.at, trainer.fork = Position(**state["position"]), state["fork"] if unchanged else None
    trainer.finishes = [Finish(**each) for each in state.get("finishes", [])]
    trainer.findings = {each["code"]: Diagnostic.from_json(each) for each in state["findings"] if same_loss}
    if trainer.effects is not None and state.get("effects"):
        trainer.effects.load_state(state["effects"])
    if not same_variables:
        trainer.at.best = trainer.at.start_best = math.inf
        trainer.begin_again(trainer.route, 0, trainer.guess)
        return ["Other initial values are trained now, so the stages begin again from the saved values."]
    return notes + _restore_points(trainer, state, same_loss)


def _restore_points(trainer: Trainer, state: dict[str, Any], same_loss: bool) -> list[str]:
    like, saved, notes = trainer.guess, state["optimizer"], []
    trainer.guess = state.get("guess", state["first"]).to(like)
    trainer.best = None if state["best"] is None else state["best"].to(like)
    trainer.failure = Iterate.from_state(state["failure"], like) if state.get("failure") else None
    route, values = (
        _saved_route(trainer, state, trainer.at.stage),
        saved["x"][: trainer.variables.size].to(like),
    )
    trainer.route = route or trainer.route
    if route is None:
        trainer.begin_again(trainer.route, 0, values)
        notes.append("The stages have changed, so the new ones begin from the saved values.")
    elif not same_loss:
        notes.append(f"Stage {trainer.at.stage + 1} begins again from the saved values.")
        trainer.begin_again(route, trainer.at.stage, values)
    else:
        trainer.optimizer = trainer.stage.build(trainer.planner.task(trainer.stage), saved["x"].to(like))
        trainer.optimizer.load_state(saved)
    if not same_loss or route is None or state["stages"][-1][1:] != trainer.planner.signature()[-1][1:]:
        trainer.score_again()
    return notes


def _saved_route(trainer: Trainer, state: dict[str, Any], index: int) -> Route | None:
    first = state["first"].to(trainer.guess)
    route = Route.from_state(state["route"], first) if "route" in state else None
    return trainer.planner.resumed(state["stages"], route, index, first)
