"""The checks around a run: before its first step, when it is stuck, and after its last."""

from node_cli.diagnostic import Code, Diagnostic
from node_cli.runner.assembly import Setup
from node_cli.runner.conclusion import Conclusion
from node_cli.runner.session import Session
from node_cli.training.loop import Trainer
from node_cli.training.optimizers.optimizer import Stuck


def before_training(session: Session, setup: Setup, trainer: Trainer) -> None:
    pass


def explain_stuck(session: Session, setup: Setup, stuck: Stuck) -> None:
    session.fail(
        stuck.evaluation.failure or Diagnostic(Code.NON_FINITE, "The loss or its gradient is not finite.")
    )


def after_training(session: Session, setup: Setup, trainer: Trainer, conclusion: Conclusion) -> None:
    session.report(conclusion.findings)
