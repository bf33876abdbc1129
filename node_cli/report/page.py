"""report.html and the plots in it."""

from node_cli.report.view import View


def write_report(view: View) -> None:
    pass
