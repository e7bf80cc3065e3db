"""`tcpl evaluate`."""

import json
from argparse import ArgumentParser, Namespace

from tcpl_plugin.cli.arguments import add_run, open_run
from tcpl_plugin.runs.run import Run


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)


def run(arguments: Namespace) -> None:
    model = Run(open_run(arguments))
    print(json.dumps(model.evaluate(arguments.data), indent=2))
