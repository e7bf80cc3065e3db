"""`tcpl select`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_run, open_run
from tcpl_plugin.evaluation.selection import STRATEGIES
from tcpl_plugin.runs.select import MEASURES, select


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser, with_data=False)
    parser.add_argument("--fraction", type=float, required=True, metavar="F", help="the share of the source to keep")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a list that tcpl and tllib both read")
    parser.add_argument("--measure", choices=MEASURES, help="by default idc for the memory head, else imagenet")
    parser.add_argument("--strategy", choices=STRATEGIES, default="mixed")
    parser.add_argument("--scores", type=Path, metavar="FILE.csv", help="also write every source image's importance")
    parser.add_argument("--source", type=Path, nargs="+", metavar="DATA", help="the run's source, if it has moved")
    parser.add_argument("--target", type=Path, metavar="DATA", help="the run's target, if it has moved")


def run(arguments: Namespace) -> None:
    choices = {name: getattr(arguments, name) for name in ("measure", "strategy", "source", "target", "scores")}
    print(f"{select(open_run(arguments), arguments.fraction, arguments.out, **choices)} images: {arguments.out}")
