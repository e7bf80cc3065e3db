"""The `tcpl` command: it parses, calls one function, and prints."""

import argparse
import atexit
import gc
import io
import logging
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from tcpl_plugin import __version__
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.files import naming_a_full_disk

ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000

COMMANDS = {
    "demo": "adapt from printed to handwritten digits, on a CPU and with no download",
    "check": "look for faults in a source and a target, and count their classes",
    "train": "adapt a classifier from a labelled source to an unlabelled target",
    "predict": "write each image's class to a CSV file",
    "evaluate": "print accuracy, and whether adapting helped, from labelled images, as JSON",
    "explain": "write pages that show why each image got its class",
    "figure": "draw the prototypes, slots or examples beside their matches, as a PDF, PNG or SVG for a paper",
    "suggest": "choose target images to label, for training or for checking, with a page to label them on",
    "audit": "print measures of how far the explanations can be trusted, as JSON",
    "prune": "make a new run without some of its evidence",
    "select": "list the source images that matter most for the target",
    "compare": "train several methods on the same data, weights and steps, and tabulate them",
    "rank": "order runs by their accuracy on labelled images",
    "export": "write the model, with its evidence, as ONNX",
    "cache": "show how much room the cached features take, or remove them",
    "tllib": "run one of tllib's scripts, unmodified, with our heads and pseudo-labeler",
}
# The module that has a command's `add_NAME_arguments` and `run_NAME`, if that is not `runs`. Only one is imported.
MODULE_OF = {
    "demo": "train",
    "check": "train",
    "train": "train",
    "compare": "compare",
    "cache": "cache",
    "tllib": "tllib",
}


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tcpl", description="Domain adaptation that shows why it answered.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == chosen:
            module = import_module(f"{__name__}.{MODULE_OF.get(name, 'runs')}")
            getattr(module, f"add_{name}_arguments")(command)
            command.set_defaults(run_command=getattr(module, f"run_{name}"))
    return parser


def _collect_garbage_seldom() -> None:
    """Importing torch and timm makes objects that stay, which Python would walk again and again, and at exit."""
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `tcpl` command in this process, with the parts that it has registered, and return the exit status.

    Args:
        arguments: The words after `tcpl`. By default, those of this process.

    Example:
        tcpl_plugin.main(["predict", "run", "sketches", "--out", "answers.csv"])
    """
    if arguments is None:
        arguments = sys.argv[1:]
        _collect_garbage_seldom()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console's encoding may lack a class name's letters
    handler, logger = logging.StreamHandler(), logging.getLogger("tcpl_plugin")
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logger.addHandler(handler)
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # large images are decoded one at a time
    for library in ("PIL", "tifffile", "timm.models._builder"):  # they log faults that we then explain
        logging.getLogger(library).setLevel(logging.CRITICAL)
    try:
        parser = _parser(next(iter(arguments), None))
        parsed, unknown = parser.parse_known_args(arguments)
        if unknown:
            raise TcplError(
                f"`tcpl {arguments[0]}` does not take {' '.join(unknown)}. See `tcpl {arguments[0]} --help`, and "
                "CHANGELOG.md for flags that have gone."
            )
        with naming_a_full_disk():
            parsed.run_command(parsed)
    except (TcplError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        return 128 + getattr(stop, "signal_number", signal.SIGINT)
    finally:
        logger.removeHandler(handler)
    return 0
