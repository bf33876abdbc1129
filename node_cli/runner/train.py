"""`node-train`: build the problem, train it, write the run folder."""

from node_cli import interrupt
from node_cli.config.job import Job
from node_cli.data.frame import to_frame
from node_cli.report.page import write_report
from node_cli.report.view import View
from node_cli.runner.assembly import Setup
from node_cli.runner.bundle import save_bundle
from node_cli.runner.conclusion import Conclusion, conclude
from node_cli.runner.diagnose import after_training, before_training, explain_stuck
from node_cli.runner.frames import events_frame, predictions_frame
from node_cli.runner.preparation import prepare
from node_cli.runner.saving import Saver
from node_cli.runner.session import Session
from node_cli.runs.result import Result
from node_cli.runs.tables import write_csv
from node_cli.training.backend import Ranks
from node_cli.training.loop import Trainer
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.scaling import calibrate
from node_cli.training.stages import plan_stages

_SECONDS_BETWEEN_UPDATES = 0.25


def run(job: Job) -> Result:
    return Session(job).run(_train)


def _train(session: Session) -> None:
    config, setup = session.config, prepare(session, Ranks())
    write_csv(to_frame(setup.dataset), session.folder / "data.csv")
    calibrate(setup.model, setup.dataset, setup.backend)
    stages = plan_stages(config.optimizer, config.train, setup.tasks)
    for number, stage in enumerate(stages, start=1):
        session.say(f"Stage {number}: {stage}.")
    trainer = Trainer(setup.tasks, stages, config.train, config.seed, config.optimizer.name == "auto")
    before_training(session, setup, trainer)
    saver = Saver(session, setup)
    save_bundle(session.job, setup)
    try:
        take_steps(session, trainer, saver)
        task, x = trainer.outcome()
    except Stuck as stuck:
        explain_stuck(session, setup, stuck)
        task, x = stuck.task, stuck.x
    except BaseException:
        saver.save(trainer)
        raise
    saver.save(trainer, x)
    session.report(trainer.findings.values())
    _write_outputs(session, setup, trainer, conclude(setup, task, x, session.result))


def take_steps(session: Session, trainer: Trainer, saver: Saver) -> None:
    train = session.config.train
    next_update, next_save = 0.0, session.seconds + train.checkpoint_seconds
    session.terminal.begin(trainer.stages, train.steps, train.starts)
    try:
        for row in trainer.run():
            saver.log.add(row, seconds := session.seconds)
            if seconds >= next_update:
                saver.log.flush()
                session.terminal.progress(row, seconds)
                next_update = seconds + _SECONDS_BETWEEN_UPDATES
            if seconds >= next_save:
                saver.save(trainer)
                next_save = session.seconds + train.checkpoint_seconds
            interrupt.poll()
    finally:
        session.result.steps = trainer.at.step
        session.terminal.end()


def _write_outputs(session: Session, setup: Setup, trainer: Trainer, conclusion: Conclusion) -> None:
    if conclusion.stuck is not None and session.result.status != "failed":
        explain_stuck(session, setup, conclusion.stuck)
    after_training(session, setup, trainer, conclusion)
    write_csv(predictions_frame(conclusion.simulation), session.folder / "predictions.csv")
    write_csv(events_frame(conclusion.simulation), session.folder / "events.csv")
    session.result.seconds = session.seconds
    write_report(
        View(
            session.folder,
            session.config,
            session.result,
            session.findings,
            setup.backend,
            conclusion.simulation,
        )
    )
