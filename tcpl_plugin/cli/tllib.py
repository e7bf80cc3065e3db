"""`tcpl tllib`."""

from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_settings, given_settings
from tcpl_plugin.tllib.launcher import run_script
from tcpl_plugin.tllib.scripts import is_launcher_setting
from tcpl_plugin.utils.errors import TcplError


def add_tllib_arguments(parser: ArgumentParser) -> None:
    parser.usage = "tcpl tllib [--recipe NAME|FILE] [--fast on|off] [--resume] [settings] -- SCRIPT.py ITS_ARGUMENTS"
    parser.epilog = "With no options the script runs as it is: its own classifier and loaders, in fp32."
    parser.add_argument("--recipe", metavar="NAME|FILE", help="take its head, labeler and losses, and not its schedule")
    parser.add_argument(
        "--fast",
        choices=["on", "off"],
        nargs="?",
        const="on",
        help="cached images, batched augmentation, mixed precision and a fused optimizer [on with any setting]",
    )
    parser.add_argument("--resume", action="store_true", help="go on from the last epoch, or only write the run")
    parser.add_argument("--overwrite", action="store_true", help="replace what --log holds, once training has ended")
    add_settings(parser, is_launcher_setting, {"head": None, "pseudo_labels": False})
    parser.add_argument("command", nargs=REMAINDER, metavar="-- SCRIPT.py ...", help="the command you already use")


def run_tllib(arguments: Namespace) -> None:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if command and Path(command[0]).name.startswith("python") and not command[0].endswith(".py"):
        command = command[1:]
    if not command:
        raise TcplError("Name the script after `--`, as in: tcpl tllib --recipe cdan-prototype -- cdan.py ...")
    fast = None if arguments.fast is None else arguments.fast == "on"
    script, settings = Path(command[0]), given_settings(arguments)
    run_script(
        script,
        command[1:],
        settings,
        arguments.recipe,
        fast=fast,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
    )
