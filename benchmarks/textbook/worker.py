"""Trains one file after another with whichever node_cli is on the path: a line of JSON in, a line out.

It is run as a script, since the checkout under test has a `benchmarks` of its own.
"""

import io
import json
import os
import signal
import sys
import time
from contextlib import redirect_stderr
from dataclasses import asdict
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import node_cli
from node_cli.diagnostic import DiagnosticError


def _train(file: str, overrides: list[str]) -> dict[str, Any]:
    try:
        result = node_cli.train(file, overrides)
    except DiagnosticError as error:
        return {"status": "refused", "findings": [error.diagnostic.as_json()]}
    findings = json.loads(Path(result.folder, "diagnostics.json").read_bytes())["findings"]
    return asdict(result) | {"findings": findings}


def _use_own_conf() -> None:
    """An editable install maps `node_cli.conf` to the installed checkout, whichever one is on the path."""
    spec = spec_from_file_location(
        "node_cli.conf", Path(node_cli.__file__).parents[1] / "conf" / "__init__.py"
    )
    sys.modules[spec.name] = module_from_spec(spec)


def main() -> None:
    _use_own_conf()
    from node_cli.report import page

    page.write_report = lambda view: None  # Before the runner imports it.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    for line in sys.stdin:
        request, began = json.loads(line), time.process_time()
        signal.setitimer(signal.ITIMER_PROF, request["limit"])  # SIGPROF ends the process.
        with redirect_stderr(io.StringIO()):
            reply = _train(request["file"], request["overrides"])
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply | {"seconds": time.process_time() - began}), file=replies, flush=True)


if __name__ == "__main__":
    main()
