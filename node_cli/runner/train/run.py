"""`node-train`: build the problem, train it, write the run folder."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from node_cli import interrupt
from node_cli.config.job import Job
from node_cli.diagnostic import Diagnostic, DiagnosticError
from node_cli.models.config import CustomConfig
from node_cli.models.custom import in_mode
from node_cli.models.effects import ModuleEffects
from node_cli.phases import phase
from node_cli.report.page import write_report
from node_cli.report.view import View
from node_cli.runner.build.assembly import Setup
from node_cli.runner.build.preparation import prepare
from node_cli.runner.check.compiled import on_faithful_engine
from node_cli.runner.check.diagnose import after_training, before_training, explain_stuck
from node_cli.runner.session import Session
from node_cli.runner.tables import events_frame, predictions_frame
from node_cli.runner.train.conclusion import Conclusion, conclude, count_starts, starts_frame
from node_cli.runner.train.large import announce_size, with_room_for_tape
from node_cli.runner.train.module_conclusion import conclude_module, items_frame, module_tasks
from node_cli.runner.train.ranks import agree, joined
from node_cli.runner.train.refining import first_point, note_stiffness, refine
from node_cli.runner.train.resuming import find_checkpoint, restore_model, restore_trainer
from node_cli.runner.train.saving import Saver
from node_cli.runner.train.side_effects import seeded_globals
from node_cli.runner.train.transfer import take_weights
from node_cli.runs.checkpoint import Checkpoint
from node_cli.runs.loss_log import OnStep
from node_cli.runs.result import Result
from node_cli.runs.tables import write_csv
from node_cli.training.loop import Trainer
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.plan import plan
from node_cli.training.review import Review, StopReason
from node_cli.training.side_by_side import run_starts

_SECONDS_BETWEEN_UPDATES = 0.25
_MOST_REFINEMENTS = 3


def run(job: Job, on_step: OnStep | None = None) -> Result:
    return Session(job).run(partial(_train, on_step=on_step))


def _train(session: Session, on_step: OnStep | None) -> None:
    ranks = session.stack.enter_context(joined(session.config))
    session.stack.enter_context(seeded_globals(session.config.seed))
    checkpoint = find_checkpoint(session)
    with phase("Reading the data and building the model"):
        setup = prepare(session, ranks)
    saver = Saver(session, setup, on_step)
    if checkpoint is None:
        saver.flush()
    setup = _ready_model(session, setup, saver, checkpoint)
    with phase("Planning the stages"):
        trainer = _ready_trainer(session, setup, saver, checkpoint)
    if checkpoint is None and session.config.train.steps != 0:
        setup, trainer = _refined_at_start(session, setup, trainer)
        saver.follow(setup)
    saver.open_board(trainer.at.step + 1)
    with in_mode(setup.model, training=True), phase("Checking the first gradient"):
        before_training(session, setup, trainer)
    announce_size(session, setup, trainer)
    _announce_stages(session, trainer)
    setup, review, inaccuracy = _optimise(session, setup, trainer, saver)
    session.report(trainer.findings.values())
    trainer.prime()
    with phase("Judging the fit"), trainer.with_buffers_of(review.x):
        if setup.model.own_loss:
            conclusion = conclude_module(setup, review, session.result)
        else:
            conclusion = conclude(setup, trainer, review, session.result)
        if conclusion.stuck is not None and session.result.status != "failed":
            explain_stuck(session, setup, conclusion.stuck)
        after_training(session, setup, trainer, conclusion, inaccuracy)
    starts = starts_frame(trainer, failed=conclusion.stuck is not None)  # All ranks take part in its solves.
    count_starts(starts, trainer.final_task, session.result)
    if session.writes:
        with phase("Writing the tables and the report"), trainer.with_buffers_of(review.x):
            setup.variables.write(review.x)
            write_csv(starts, session.folder / "starts.csv")
            _write_outputs(session, setup, conclusion, trainer)
    ranks.gather(None)  # Wait for the writing rank: torchrun kills it if another exits with an error.


def _ready_model(session: Session, setup: Setup, saver: Saver, checkpoint: Checkpoint | None) -> Setup:
    config = session.config
    with phase("Measuring the sizes of the states"):
        setup.calibrate()
    if checkpoint is not None:
        restore_model(setup, checkpoint, saver.identity)
    elif config.train.init_from:
        take_weights(session, setup, config.train.init_from)
    saver.follow(setup := with_room_for_tape(session, on_faithful_engine(session, setup.retuned())))
    return setup


def _ready_trainer(session: Session, setup: Setup, saver: Saver, checkpoint: Checkpoint | None) -> Trainer:
    agree(setup, None if checkpoint is None else checkpoint["step"])
    trainer = _new_trainer(setup, _effects(setup))
    if checkpoint is not None:
        restore_trainer(session, trainer, checkpoint, saver.identity)
        saver.carry_on(trainer.at.step, checkpoint["data"])
    return trainer


def _new_trainer(setup: Setup, effects: ModuleEffects | None) -> Trainer:
    config = setup.config
    planner = plan(config.optimizer, config.train, setup.tasks, config.seed)
    trainer = Trainer(planner, config.train, config.seed, config.optimizer.name == "auto")
    trainer.effects = effects
    return trainer


def _announce_stages(session: Session, trainer: Trainer) -> None:
    """A fixed plan is printed at once, and `auto`'s stages as it chooses them."""

    def announce() -> None:
        at = trainer.at
        session.terminal.replan(trainer.stages, max(trainer.config.starts, at.start + 1))
        if at.start == 0:
            session.say(next(_stage_lines(trainer, at.stage, at.start_step - at.stage_step)))
        elif at.further and at.start == trainer.config.starts and at.stage == 0:
            session.say("There may be a better fit, so more starts are tried. starts.csv will list them.")

    if not trainer.variables.size:
        return
    if trainer.planner.adapts:
        trainer.on_stage = announce
        announce()
        return
    for line in _stage_lines(trainer, 0, 0):
        session.say(line)


def _stage_lines(trainer: Trainer, first: int, taken: int) -> Iterator[str]:
    """From stage `first` on, each with the steps that train.steps leaves it after those `taken` before."""
    left, exact = trainer.allowance(0) - taken, True
    for number, stage in enumerate(trainer.stages[first:], start=first + 1):
        takes_the_rest = number == len(trainer.stages) and math.isfinite(left)
        steps = int(max(0, left if takes_the_rest else min(left, stage.steps)))
        yield f"Stage {number}: {stage.described(steps, exact or math.isinf(left))}."
        # A second-order stage may end at any step, and leave the rest to the next.
        left, exact = left - steps * stage.first_order, exact and stage.first_order


def _refined_at_start(session: Session, setup: Setup, trainer: Trainer) -> tuple[Setup, Trainer]:
    """A finding waits for the end, since only the point that is reported has to be solved well."""
    if not setup.backend.method.automatic:
        return setup, trainer
    refined, _ = refine(session, setup, *first_point(setup, trainer))
    if refined is setup:
        return setup, trainer
    setup.variables.write(trainer.values)
    if not setup.config.train.init_from:  # A hidden state may have been measured without its pulse.
        refined.calibrate()
        refined = refined.retuned()
    return refined, _new_trainer(refined, trainer.effects)


def _effects(setup: Setup) -> ModuleEffects | None:
    """Only a user's module can have any, and not if the compiler has accepted it."""
    if own := setup.model.own_loss:
        return own.effects
    if isinstance(setup.config.model, CustomConfig) and not setup.backend.engine.capabilities.compiled:
        return ModuleEffects(setup.model.module, setup.config.seed, setup.backend.placement.device)
    return None


def _optimise(
    session: Session, setup: Setup, trainer: Trainer, saver: Saver
) -> tuple[Setup, Review, Diagnostic | None]:
    """Train, and return the setup, the point to report, and any finding on the solver's error.

    The steps taken are saved however it ends.
    """
    session.save_now = lambda: saver.save_progress(trainer)
    try:
        # The solver's error can make a good fit look poor, so it is checked before any further start.
        trainer.holds_further_starts = True
        take_steps(session, trainer, saver)
        setup, review, inaccuracy = _checked(session, setup, trainer, saver)
        trainer.holds_further_starts, start = False, trainer.at.start
        take_steps(session, trainer, saver)
        if trainer.at.start > start:
            setup, review, inaccuracy = _checked(session, setup, trainer, saver)
        note_stiffness(setup, review.x)
        saver.save(trainer, review.x)
    except Stuck as stuck:
        saver.save(trainer, stuck.x)
        explain_stuck(session, saver.setup, stuck)
        return saver.setup, Review(stuck.task, stuck.x, StopReason.FAILED_SOLVES), None
    except interrupt.Interrupted:
        saver.save_progress(trainer)
        raise
    except BaseException:
        _save_after_error(session, trainer, saver)
        raise
    return setup, review, inaccuracy


def _checked(
    session: Session, setup: Setup, trainer: Trainer, saver: Saver, rounds: int = _MOST_REFINEMENTS
) -> tuple[Setup, Review, Diagnostic | None]:
    """Trains on if the compiled code or the solver turns out to be wrong at the point reached."""
    review = trainer.outcome()
    if (changed := on_faithful_engine(session, setup, review.x)) is not setup:
        trainer.effects = _effects(changed)
    else:
        changed, inaccuracy = refine(session, setup, review.task, review.x, rounds > 0, end=review)
        if changed is setup:
            return setup, review, inaccuracy
    saver.follow(changed)
    trainer.carry_on_with(changed.tasks, review.x)
    take_steps(session, trainer, saver)
    return _checked(session, changed, trainer, saver, rounds - 1)


@interrupt.unbroken
def _save_after_error(session: Session, trainer: Trainer, saver: Saver) -> None:
    """Save only if a step was taken, so that the folder can otherwise be used for another attempt."""
    try:
        if trainer.at.step:
            saver.save_progress(trainer)
    except DiagnosticError as error:
        session.report([error.diagnostic])


@interrupt.unbroken
def take_steps(session: Session, trainer: Trainer, saver: Saver) -> None:
    train = session.config.train
    next_update = next_save = 0.0  # A checkpoint after the first step shows at once that saving works.
    session.terminal.begin(trainer.stages, train.steps, max(train.starts, trainer.at.start + 1))
    rows = run_starts(trainer)
    try:
        interrupt.poll()
        with phase("Taking a step") as step:
            for row in rows:
                step.begin_again()
                saver.add(row, seconds := session.seconds)
                if row.step < trainer.at.step:  # Nothing may be saved until the log has caught up.
                    continue
                if seconds >= next_update:
                    saver.flush()
                    session.terminal.progress(row, seconds)
                    next_update = seconds + _SECONDS_BETWEEN_UPDATES
                if seconds >= next_save:
                    saver.save(trainer)
                    next_save = session.seconds + train.checkpoint_seconds
                interrupt.poll()
    finally:
        rows.close()
        session.result.steps = trainer.at.step
        session.terminal.end()


def _write_outputs(session: Session, setup: Setup, conclusion: Conclusion, trainer: Trainer) -> None:
    tasks = module_tasks(setup) if setup.model.own_loss else []
    if not tasks or conclusion.stuck is None:
        predictions = items_frame(session, setup) if tasks else predictions_frame(conclusion.simulation)
        write_csv(predictions, session.folder / "predictions.csv")
    write_csv(events_frame(conclusion.simulation), session.folder / "events.csv")
    session.result.seconds = session.seconds
    findings, known = list(session.findings), len(session.findings)
    write_report(
        View(
            session.folder,
            session.config,
            session.result,
            findings,
            setup.backend,
            conclusion.scored,
            setup.variables,
            trainer.own_stages,
            shown=tasks[-1] if tasks and conclusion.stuck is None else None,
            name=session.job.name,
        )
    )
    session.report(findings[known:])  # Of plots that could not be drawn.
