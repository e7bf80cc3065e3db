"""`tcpl audit`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_run, open_run
from tcpl_plugin.runs.audit import SAMPLE, SECOND_BACKBONE, audit


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--sample", type=int, default=SAMPLE, metavar="N", help="how many of the images to use")
    parser.add_argument("--source", type=Path, nargs="+", metavar="DATA", help="the run's source, if it has moved")
    parser.add_argument(
        "--second-backbone", default=SECOND_BACKBONE, metavar="NAME", help="a model that judges nearness too, or none"
    )


def run(arguments: Namespace) -> None:
    second = None if arguments.second_backbone == "none" else arguments.second_backbone
    print(json.dumps(audit(open_run(arguments), arguments.data, arguments.sample, arguments.source, second), indent=2))
