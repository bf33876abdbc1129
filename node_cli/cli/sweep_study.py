"""An Optuna study that is kept in a database, so that a later sweep can carry it on."""

from omegaconf import DictConfig
from optuna.storages import RDBStorage
from sqlalchemy.exc import SQLAlchemyError

from node_cli.diagnostic import bad_config

_KEY = "hydra.sweeper.storage"


def open_study(sweeper: DictConfig) -> None:
    """Make the database's tables, and see that the study has a name to be found by.

    Optuna 2, which Hydra's plugin needs, never commits the version of a new database's tables, and SQLAlchemy
    2 no longer does so unasked. Once that is recorded, the two work together.
    """
    url = sweeper.storage.get("url") if isinstance(sweeper.storage, DictConfig) else sweeper.storage
    if url is None:
        return
    sweeper.study_name = sweeper.study_name or "node-train"  # Optuna would make up a new one each time.
    try:
        RDBStorage(str(url), {"isolation_level": "AUTOCOMMIT"}).engine.dispose()
    except (SQLAlchemyError, ImportError, RuntimeError) as error:
        reason = str(getattr(error, "orig", None) or error.__cause__ or error).splitlines()[0].rstrip(".")
        fix = (
            "Write sqlite:///study.db, or sqlite:////ABSOLUTE/study.db, in a folder that exists and has room."
        )
        raise bad_config(_KEY, f"The study's database cannot be opened: {reason}.", fix) from None
