"""`tcpl demo`."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.runs.demo import demo


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the folder to write")
    parser.add_argument("--overwrite", action="store_true", help="discard the run that RUN holds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def run(arguments: Namespace) -> None:
    result = demo(arguments.out, seed=arguments.seed, device=arguments.device, overwrite=arguments.overwrite)
    next_command = ["tcpl", "explain", arguments.out, result.target / "3", "--out", arguments.out / "threes"]
    print("Accuracy on handwritten digits, with labels for printed ones only:")
    print(f"  CDAN                                         {result.plain_accuracy:.1f}%")
    print(f"  CDAN with prototypes and the pseudo-labeler  {result.our_accuracy:.1f}%")
    print(f"Report: {result.report}")
    print(f"Explanations: {result.explanations}")
    print(f"Next: {shlex.join(map(str, next_command))}")
