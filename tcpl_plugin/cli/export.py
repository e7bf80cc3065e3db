"""`tcpl export`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.runs.export import export
from tcpl_plugin.runs.reader import StoredRun


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.onnx")


def run(arguments: Namespace) -> None:
    export(StoredRun(arguments.run, "cpu"), arguments.out)
    print(f"Model: {arguments.out}")
