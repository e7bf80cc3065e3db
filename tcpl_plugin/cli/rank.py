"""`tcpl rank`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_machine, add_validator, given_reading
from tcpl_plugin.compare.rank import rank_runs


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="their snapshots are ranked too")
    parser.add_argument("--target", type=Path, metavar="DATA", help="by default, the first run's target")
    add_validator(parser)
    add_machine(parser)


def run(arguments: Namespace) -> None:
    choices = {
        name: getattr(arguments, name) for name in ("runs", "target", "validator", "device", "data_root", "skip_bad")
    }
    print(json.dumps(rank_runs(**choices, **given_reading(arguments)), indent=2))
