"""Run under torchrun: trains the jobs of a JSON file one after another, and notes how each ends."""

import json
import os
import sys
from pathlib import Path

import node_cli
from node_cli.diagnostic import DiagnosticError
from node_cli.runner.train import run as train

train.write_report = lambda view: None
jobs, rank = Path(sys.argv[1]), os.environ["RANK"]
for name, (file, overrides) in json.loads(jobs.read_text()).items():
    try:
        result = node_cli.train(file, [each.replace("RANK", rank) for each in overrides])
        ending = [result.exit_status, result.reason]
    except DiagnosticError as error:
        ending = [error.exit_status, error.diagnostic.message]
    jobs.with_name(f"{name}.{rank}.json").write_text(json.dumps(ending))
