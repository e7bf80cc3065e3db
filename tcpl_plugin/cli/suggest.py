"""`tcpl suggest`."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from tcpl_plugin.cli.arguments import add_run, open_run
from tcpl_plugin.runs.suggest import suggest


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser, with_data=False)
    parser.add_argument("--count", type=int, required=True, metavar="N", help="how many images")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.csv", help="FILE.html is written beside it")
    draws = parser.add_mutually_exclusive_group()
    for draw, purpose in {
        "changed": "a random sample of the answers that adapting changed, to learn whether it helped",
        "random": "a random sample of the target, to measure accuracy or to back --least-accuracy",
    }.items():
        draws.add_argument(f"--{draw}", dest="draw", action="store_const", const=draw, default="useful", help=purpose)
    several: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "metavar": "DATA"}
    parser.add_argument("--target", **several, help="by default, the run's target")
    parser.add_argument("--labels", **several, default=[], help="pass over these images too")


def run(arguments: Namespace) -> None:
    choices = {name: getattr(arguments, name) for name in ("target", "labels", "draw")}
    count = suggest(open_run(arguments), arguments.count, arguments.out, **choices)
    folder, sheet = (shlex.quote(str(path)) for path in (arguments.run, arguments.out))
    is_to_teach = arguments.draw == "useful"
    command = f"train --from {folder} --labels {sheet} --out NEW" if is_to_teach else f"evaluate {folder} {sheet}"
    print(
        f"{count} images to label. Open {arguments.out.with_suffix('.html')}, label them, press Save, and run the "
        f"command that it shows.\nOr fill in the `label` column of {arguments.out}, and run: tcpl {command}"
    )
