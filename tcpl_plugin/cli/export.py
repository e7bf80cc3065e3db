"""`tcpl export`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.runs.export import export, image_contents
from tcpl_plugin.runs.reader import StoredRun


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.onnx")


def run(arguments: Namespace) -> None:
    stored = StoredRun(arguments.run, "cpu")
    model, *weights = export(stored, arguments.out)
    print(f"Model: {model}")
    for file in weights:
        print(f"Its weights are too large for one file, and are in {file}. Keep the two together, under these names.")
    print(image_contents(stored))
