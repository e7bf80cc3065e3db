"""`tcpl compare`."""

import re
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_settings, given_settings
from tcpl_plugin.compare.compare import compare
from tcpl_plugin.compare.grid import GROUPS, plan
from tcpl_plugin.compare.shapes import SHAPES, WHOLE
from tcpl_plugin.report.comparison import MARKDOWN, RESULTS
from tcpl_plugin.tllib.compared import run_script_cell
from tcpl_plugin.utils.errors import TcplError, bulleted

METHODS_HELP = (
    "each is parts joined by +: a recipe or a tllib script, a head, an alignment, pl (pseudo-labels on) and KEY=VALUE, "
    "as in cdan+prototype+pl; or zero-shot. Groups: "
    f"default ({' '.join(GROUPS['default'])}), tcpl-ablations, idc-ablations"
)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ArgumentTypeError("write it as I/N, with I from 1 to N")
    return int(match[1]), int(match[2])


def add_compare_arguments(parser: ArgumentParser) -> None:
    parser.usage = "tcpl compare --source DATA --target DATA --out DIR [--methods ...] [--seeds ...] [settings]"
    parser.epilog = "--recipe, --head, --alignment, --pseudo-labels and --labeler add a method. Other flags go to all."
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="finished cells in it are not repeated")
    parser.add_argument("--methods", nargs="+", default=["default"], metavar="METHOD", help=METHODS_HELP)
    parser.add_argument("--tasks", nargs="+", default=[], metavar="SOURCE:TARGET", help="names under --data-root")
    parser.add_argument("--seeds", nargs="+", type=int, default=[], metavar="N")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[WHOLE], help="cuts of each task, one a seed")
    parser.add_argument("--recipe", metavar="NAME|FILE", help="its data, backbone, crop and steps go to every method")
    parser.add_argument("--devices", nargs="+", default=[], metavar="DEVICE", help="share the cells out among these")
    parser.add_argument("--shard", type=_shard, default=(1, 1), metavar="I/N", help="this array job's share of cells")
    parser.add_argument("--script-args", type=shlex.split, default=[], metavar="'...'", help="more flags for scripts")
    parser.add_argument("--resume", action="store_true", help="changes nothing: a comparison always resumes")
    add_settings(parser)


def run_compare(arguments: Namespace) -> None:
    out = arguments.out.expanduser().absolute()
    settings = given_settings(arguments)
    cells = plan(out, arguments.methods, arguments.tasks, arguments.seeds, arguments.recipe, settings, arguments.shapes)
    cells = [replace(cell, script_arguments=arguments.script_args) if cell.method.script else cell for cell in cells]
    rows = compare(cells, out, run_script_cell, shard=arguments.shard, devices=arguments.devices)
    if rows:
        print((out / MARKDOWN).read_text(encoding="utf-8"))
    print(f"{len(rows)} of {len(cells)} cells: {out / RESULTS}")
    failed = [f"{row['method']}, {row['task']}, seed {row['seed']}: {row['error']}" for row in rows if row["error"]]
    if failed:
        raise TcplError(f"Some cells failed. The same command tries them again:{bulleted(failed)}")
