"""`tcpl tllib`."""

from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_settings, given_settings
from tcpl_plugin.tllib.launcher import run_script
from tcpl_plugin.tllib.settings import is_launcher_setting
from tcpl_plugin.utils.errors import TcplError


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = (
        "tcpl tllib [--recipe NAME|FILE] [--head HEAD] [--labeler NAME] [settings] -- SCRIPT.py ITS_ARGUMENTS"
    )
    parser.epilog = "With no options the script runs as it is: its own classifier, no pseudo-labels, and fp32."
    parser.add_argument("--recipe", metavar="NAME|FILE", help="take its head, labeler and losses, and not its schedule")
    add_settings(parser, is_launcher_setting, {"head": None, "pseudo_labels": False, "precision": "fp32"})
    parser.add_argument("command", nargs=REMAINDER, metavar="-- SCRIPT.py ...", help="the command you already use")


def run(arguments: Namespace) -> None:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if command and Path(command[0]).name.startswith("python") and not command[0].endswith(".py"):
        command = command[1:]
    if not command:
        raise TcplError("Name the script after `--`, as in: tcpl tllib --head examples -- dann.py data/office31 ...")
    run_script(Path(command[0]), command[1:], given_settings(arguments), arguments.recipe)
