"""An Optuna study that is kept in a database, so that a later sweep can carry it on."""

from omegaconf import DictConfig
from optuna import load_study
from optuna.storages import RDBStorage
from optuna.study import StudyDirection
from sqlalchemy.exc import SQLAlchemyError

from node_cli.cli.sweep_space import SearchSpace
from node_cli.cli.sweep_summary import EarlierBest
from node_cli.diagnostic import bad_config

_KEY = "hydra.sweeper.storage"


def open_study(sweeper: DictConfig, space: SearchSpace) -> EarlierBest | None:
    """Make the database's tables, see that the study has a name to be found by, and give its best so far.

    Optuna 2, which Hydra's plugin needs, never commits the version of a new database's tables, and SQLAlchemy
    2 no longer does so unasked. Once that is recorded, the two work together.
    """
    url = sweeper.storage.get("url") if isinstance(sweeper.storage, DictConfig) else sweeper.storage
    if url is None:
        return None
    sweeper.study_name = sweeper.study_name or "node-train"  # Optuna would make up a new one each time.
    try:
        storage = RDBStorage(str(url), {"isolation_level": "AUTOCOMMIT"})
        try:
            return _best(storage, sweeper.study_name, space)
        finally:
            storage.engine.dispose()
    except (SQLAlchemyError, ImportError, RuntimeError) as error:
        reason = str(getattr(error, "orig", None) or error.__cause__ or error).splitlines()[0].rstrip(".")
        fix = (
            "Write sqlite:///study.db, or sqlite:////ABSOLUTE/study.db, in a folder that exists and has room."
        )
        raise bad_config(_KEY, f"The study's database cannot be opened: {reason}.", fix) from None


def _best(storage: RDBStorage, name: str, space: SearchSpace) -> EarlierBest | None:
    try:
        study = load_study(study_name=name, storage=storage)
        trial = study.best_trial
    except (KeyError, ValueError, RuntimeError):  # A new study, no completed trial, or several objectives.
        return None
    point = space.point([f"{key}={value}" for key, value in trial.params.items()])
    swept = " ".join(f"{each.key}={each.text}" for each in point)
    return EarlierBest(trial.values[0], swept, study.direction == StudyDirection.MAXIMIZE)
