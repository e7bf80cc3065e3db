"""`tcpl predict`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_run, open_run
from tcpl_plugin.runs.run import Run, write_predictions
from tcpl_plugin.utils.outputs import Output


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.csv")
    parser.add_argument("--reject-below", type=float, metavar="P", help="reject answers with a lower confidence")
    parser.add_argument("--reject-rate", type=float, metavar="F", help="reject this share, the least certain first")


def run(arguments: Namespace) -> None:
    stored = open_run(arguments)
    output, model = Output("predict", [arguments.data, *stored.inputs()]), Run(stored)
    output.check(arguments.out)
    predictions = model.predict(arguments.data, reject_below=arguments.reject_below, reject_rate=arguments.reject_rate)
    write_predictions(predictions, arguments.out, output)
    print(f"{len(predictions)} predictions, {sum(item.rejected for item in predictions)} rejected: {arguments.out}")
