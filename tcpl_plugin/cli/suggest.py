"""`tcpl suggest`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_run, open_run
from tcpl_plugin.runs.suggest import suggest


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser, with_data=False)
    parser.add_argument("--count", type=int, required=True, metavar="N", help="how many images")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.csv", help="FILE.html is written beside it")
    parser.add_argument("--random", action="store_true", help="a random handful, to measure accuracy with --test")
    parser.add_argument("--target", type=Path, nargs="+", metavar="DATA", help="by default, the run's target")
    parser.add_argument("--labels", type=Path, nargs="+", default=[], metavar="DATA", help="pass over these images too")


def run(arguments: Namespace) -> None:
    choices = {name: getattr(arguments, name) for name in ("target", "labels", "random")}
    count = suggest(open_run(arguments), arguments.count, arguments.out, **choices)
    print(f"{count} images to label: open {arguments.out.with_suffix('.html')}, or fill in {arguments.out}")
