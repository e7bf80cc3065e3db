"""`tcpl explain`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_run, open_run
from tcpl_plugin.runs.run import Run


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets index.html and explanations.json")


def run(arguments: Namespace) -> None:
    model = Run(open_run(arguments))
    explanations = model.explain(arguments.data, out=arguments.out)
    print(f"{len(explanations)} explanations: {arguments.out / 'index.html'}")
