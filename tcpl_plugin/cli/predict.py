"""`tcpl predict`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_run, open_run
from tcpl_plugin.runs.run import Run, write_predictions
from tcpl_plugin.utils.outputs import Output


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.csv")
    parser.add_argument("--reject-below", type=float, metavar="C", help="reject answers with a lower confidence")
    parser.add_argument("--reject-rate", type=float, metavar="F", help="reject this share, the least certain first")
    parser.add_argument(
        "--least-accuracy",
        type=float,
        metavar="A",
        help="reject so that the accepted answers are this accurate, with 90%% confidence; needs --labels",
    )
    parser.add_argument(
        "--labels", type=Path, nargs="+", action="extend", metavar="DATA", help="a filled-in `suggest --random` file"
    )


def run(arguments: Namespace) -> None:
    stored = open_run(arguments)
    output = Output("predict", [arguments.data, *(arguments.labels or ()), *stored.inputs()])
    output.check(arguments.out)
    choices = {name: getattr(arguments, name) for name in ("reject_below", "reject_rate", "least_accuracy", "labels")}
    predictions = Run(stored).predict(arguments.data, **choices)
    write_predictions(predictions, arguments.out, output)
    accepted = [item.confidence for item in predictions if not item.rejected]
    print(f"{len(predictions)} predictions, {len(predictions) - len(accepted)} rejected: {arguments.out}")
    if arguments.least_accuracy and accepted:
        print(
            f"{len(accepted) / len(predictions):.0%} are accepted, those with a confidence of {min(accepted):.4f} or "
            f"more. With 90% confidence, at least {100 * arguments.least_accuracy:g}% of such answers are right."
        )
