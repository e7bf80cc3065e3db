"""`tcpl explain`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_run, open_run
from tcpl_plugin.runs.pages.explained import explain


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets index.html and explanations.json")
    parser.add_argument(
        "--why-not", nargs="+", action="extend", default=[], metavar="CLASS", help="show these classes' evidence too"
    )


def run(arguments: Namespace) -> None:
    explanations = explain(open_run(arguments), arguments.data, out=arguments.out, why_not=arguments.why_not)
    print(f"{len(explanations)} explanations: {arguments.out / 'index.html'}")
