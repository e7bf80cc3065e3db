"""Arguments that several commands share."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import yaml

from tcpl_plugin.config.settings import LAYOUT_KEYS, setting_fields
from tcpl_plugin.nn.registry import LOSSES

if TYPE_CHECKING:
    from tcpl_plugin.runs.reader import StoredRun

READING_FLAGS = (*LAYOUT_KEYS, "pixel_range")


def add_run(parser: ArgumentParser, with_data: bool = True) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a folder written by `tcpl train` or `tcpl tllib`")
    if with_data:
        parser.add_argument("data", type=Path, metavar="DATA", help="a folder of images, an image list or an image")
    add_machine(parser)


def add_machine(parser: ArgumentParser) -> None:
    parser.add_argument("--data-root", type=Path, metavar="DIR", help="where a list's files lie, if they have moved")
    parser.add_argument("--skip-bad", action="store_true", help="leave out missing and unreadable images")
    add_settings(parser, lambda key: key in READING_FLAGS)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def _numbers(text: str) -> list[str]:
    return text.strip("[]()").replace(",", " ").split()


def add_settings(
    parser: ArgumentParser, wanted: Callable[[str], bool] = lambda key: True, defaults: dict[str, Any] | None = None
) -> None:
    """A flag for each recipe key. Values stay text, and the configuration's own types check them."""
    groups: dict[str, Any] = {}
    for key, field in setting_fields():
        if not wanted(key) or key.startswith("trained_by."):
            continue
        section = key.rpartition(".")[0] or "settings"
        names = ["from", key] if key == "from_run" else [key]
        form: dict[str, Any] = {"metavar": "VALUE"}
        if field.annotation in (bool, bool | None):
            form = {"metavar": "on|off", "nargs": "?", "const": "on"}
        elif key in ("source", "target", "labels"):
            form = {"metavar": "DATA", "nargs": "+" if key == "target" else "*", "action": "extend"}
        elif key == "tune":
            form = {"metavar": "none|lora|all"}
        elif key == "from_run":
            form = {"metavar": "RUN"}
        elif key == "alignment":
            form = {"metavar": "|".join(["none", *LOSSES]), "nargs": "+"}
        elif key.endswith("_column"):
            form = {"metavar": "NAME"}
        elif key.endswith("pixel_range"):
            form = {"metavar": "LOW,HIGH", "type": _numbers}
        elif get_origin(field.annotation) is tuple:
            form = {"metavar": "N,N", "type": _numbers}
        elif get_origin(field.annotation) is Literal:
            form = {"metavar": "|".join(get_args(field.annotation))}
        value = (defaults or {}).get(key, field.default)
        default = "" if value is None else f" [{yaml.safe_dump([value], default_flow_style=True)[1:-2]}]"
        if section not in groups:
            groups[section] = parser.add_argument_group(section)
        help_text = f"{field.description or ''}{default}".replace("%", "%%")
        groups[section].add_argument(
            *(f"--{name.replace('_', '-')}" for name in names),
            dest=key,
            default=SUPPRESS,
            help=help_text,
            **form,
        )


def given_settings(arguments: Namespace) -> dict[str, Any]:
    given = {key: getattr(arguments, key) for key, _ in setting_fields() if key in arguments}
    return given | {key: given[key][0] for key in ["alignment"] if len(given.get(key, ())) == 1}


def given_reading(arguments: Namespace) -> dict[str, Any]:
    return {key: getattr(arguments, key) for key in READING_FLAGS if key in arguments}


def open_run(arguments: Namespace) -> "StoredRun":
    from tcpl_plugin.runs.reader import StoredRun  # which `check` and --help need not wait for

    return StoredRun(
        arguments.run, arguments.device, arguments.data_root, arguments.skip_bad, **given_reading(arguments)
    )
