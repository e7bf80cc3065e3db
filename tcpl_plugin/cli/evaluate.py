"""`tcpl evaluate`."""

import json
import sys
from argparse import ArgumentParser, Namespace

from tcpl_plugin.cli.arguments import add_run, open_run
from tcpl_plugin.evaluation.verdict import in_words
from tcpl_plugin.runs.run import Run


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)


def run(arguments: Namespace) -> None:
    result = Run(open_run(arguments)).evaluate(arguments.data)
    print(json.dumps(result, indent=2))
    print(in_words(result), file=sys.stderr)
