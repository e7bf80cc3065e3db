"""`tcpl rank`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_machine, given_reading
from tcpl_plugin.compare.rank import rank_runs


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    parser.add_argument(
        "--labels",
        "--target",
        dest="target",
        type=Path,
        action="append",
        metavar="DATA",
        help="labelled images, such as a filled-in `suggest --random` file; by default the first run's test or target",
    )
    add_machine(parser)


def run(arguments: Namespace) -> None:
    choices = {name: getattr(arguments, name) for name in ("runs", "target", "device", "data_root", "skip_bad")}
    print(json.dumps(rank_runs(**choices, **given_reading(arguments)), indent=2))
