"""`tcpl prune`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_run, open_run
from tcpl_plugin.runs.prune import prune


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser, with_data=False)
    parser.add_argument("--out", type=Path, required=True, metavar="NEW_RUN", help="RUN itself is left untouched")
    parser.add_argument(
        "--units", nargs="+", default=[], metavar="CLASS:NUMBER", help="these examples, prototypes or slots"
    )
    parser.add_argument(
        "--images", nargs="+", default=[], type=Path, metavar="IMAGE", help="all evidence from these training images"
    )
    parser.add_argument("--fraction", type=float, default=0, metavar="F", help="the least used share of each class")
    parser.add_argument("--target", type=Path, metavar="DATA", help="the run's target, if it has moved")


def run(arguments: Namespace) -> None:
    choices = {name: getattr(arguments, name) for name in ("units", "images", "fraction", "target")}
    print(json.dumps(prune(open_run(arguments), arguments.out, **choices), indent=2))
