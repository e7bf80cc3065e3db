"""`tcpl check`."""

from argparse import ArgumentParser, Namespace

from rich.console import Console
from rich.table import Column, Table

from tcpl_plugin.cli.arguments import add_settings, given_settings
from tcpl_plugin.config.settings import DATA_KEYS
from tcpl_plugin.runs.request import Request


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--recipe", metavar="FILE", help="a recipe to check too")
    add_settings(parser, lambda key: key in DATA_KEYS)


def run(arguments: Namespace) -> None:
    task = Request.of(arguments.recipe, given_settings(arguments)).read()
    counts = [Column(title, justify="right") for title in ("source", "target")]
    table = Table(Column("class", overflow="fold"), *counts, box=None, pad_edge=False)
    for name, in_source, in_target in [*task.class_counts(), ("(all)", len(task.source), len(task.target))]:
        table.add_row(name, str(in_source), str(in_target))
    Console(markup=False, emoji=False, highlight=False).print(table)
