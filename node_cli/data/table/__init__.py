"""The reader of users' tables."""

from node_cli.data.table.load import load_table

__all__ = ["load_table"]
