import pytest

from node_cli.data.config import TableConfig
from node_cli.data.dataset import Wanted
from node_cli.data.table.load import load_table
from node_cli.diagnostic import DiagnosticError


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


@pytest.fixture
def load(write):
    """Load text as a table: the required and optional names, or with neither, every numeric column."""

    def load(content=None, required=(), optional=(), **keys):
        if content is not None:
            keys["path"] = write(content)
        names = {name: f"model.observe.{name}" for name in required}
        return load_table(TableConfig(**keys), Wanted(names, tuple(optional), not required and not optional))

    return load


@pytest.fixture
def refusal(load):
    def refusal(*args, **keys):
        with pytest.raises(DiagnosticError) as raised:
            load(*args, **keys)
        assert raised.value.exit_status == 2
        return raised.value.diagnostic

    return refusal
