"""`tcpl predict`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_run
from tcpl_plugin.files import check_output
from tcpl_plugin.workflows.run import load, write_predictions


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.csv")
    parser.add_argument("--reject-below", type=float, metavar="P", help="reject answers with a lower confidence")
    parser.add_argument("--reject-rate", type=float, metavar="F", help="reject this share, the least certain first")


def run(arguments: Namespace) -> None:
    check_output(arguments.out, inputs=[arguments.data])
    model = load(arguments.run, device=arguments.device, data_root=arguments.data_root)
    predictions = model.predict(arguments.data, reject_below=arguments.reject_below, reject_rate=arguments.reject_rate)
    write_predictions(predictions, arguments.out)
    print(f"{len(predictions)} predictions, {sum(item.rejected for item in predictions)} rejected: {arguments.out}")
