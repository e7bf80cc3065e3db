"""`tcpl check`."""

from argparse import ArgumentParser, Namespace

from rich.console import Console
from rich.table import Column, Table

from tcpl_plugin import recipes
from tcpl_plugin.cli.arguments import add_settings, given_settings
from tcpl_plugin.config import DATA_KEYS
from tcpl_plugin.workflows.task import read_task


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--recipe", default=recipes.DEFAULT_RECIPE, metavar="FILE", help="a recipe to check too")
    add_settings(parser, lambda key: key in DATA_KEYS)


def run(arguments: Namespace) -> None:
    task = read_task(recipes.resolve(arguments.recipe, given_settings(arguments)))
    counts = [Column(title, justify="right") for title in ("source", "target")]
    table = Table(Column("class", overflow="fold"), *counts, box=None, pad_edge=False)
    for name, in_source, in_target in [*task.class_counts(), ("(all)", len(task.source), len(task.target))]:
        table.add_row(name, str(in_source), str(in_target))
    Console(markup=False, emoji=False, highlight=False).print(table)
