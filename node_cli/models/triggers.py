"""The rules that an event follows, whether it was written in YAML or in Python."""

from node_cli.diagnostic import bad_config, suggest
from node_cli.models.config import EventConfig
from node_cli.ode.system import DIRECTIONS, Trigger


def trigger_of(event: EventConfig, key: str) -> Trigger:
    given = {
        Trigger.WHEN: event.when is not None,
        Trigger.AT: event.at is not None,
        Trigger.ROWS: event.rows is not None,
        Trigger.EVERY_STEP: event.every_step,
    }
    triggers = [trigger for trigger, present in given.items() if present]
    if len(triggers) != 1:
        fix = "Give it exactly one of `when`, `at`, `rows` and `every_step`."
        raise bad_config(key, f"The event has {len(triggers)} triggers.", fix)
    if not (event.set or event.stop):
        raise bad_config(key, "The event has no action.", "Give it `set`, `stop: true`, or both.")
    if event.direction not in DIRECTIONS:
        raise bad_config(
            f"{key}.direction",
            f"Unknown direction '{event.direction}'.",
            suggest(event.direction, DIRECTIONS),
        )
    if event.direction != "both" and triggers != [Trigger.WHEN]:
        raise bad_config(f"{key}.direction", "Only a `when` event has a direction.", "Remove it.")
    return triggers[0]
