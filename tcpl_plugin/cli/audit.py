"""`tcpl audit`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_run, open_run
from tcpl_plugin.runs.audit import SAMPLE, audit


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--sample", type=int, default=SAMPLE, metavar="N", help="images to delete from and perturb")
    parser.add_argument("--source", type=Path, nargs="+", metavar="DATA", help="the run's source, if it has moved")


def run(arguments: Namespace) -> None:
    print(json.dumps(audit(open_run(arguments), arguments.data, arguments.sample, arguments.source), indent=2))
