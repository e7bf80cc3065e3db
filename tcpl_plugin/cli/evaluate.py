"""`tcpl evaluate`."""

import json
from argparse import ArgumentParser, Namespace

from tcpl_plugin.cli.arguments import add_run
from tcpl_plugin.workflows.run import load


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)


def run(arguments: Namespace) -> None:
    model = load(arguments.run, device=arguments.device, data_root=arguments.data_root)
    print(json.dumps(model.evaluate(arguments.data), indent=2))
