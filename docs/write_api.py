"""Writes api.md from the public API's docstrings: python docs/write_api.py"""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import tcpl_plugin
from tcpl_plugin import nn
from tcpl_plugin.runs.run import Run
from tcpl_plugin.tllib.classifiers import DropInClassifier, DropInMddClassifier

FILE = Path(__file__).with_name("api.md")
OPENING = """# Python API

These names are in `tcpl_plugin`, and those of the last section in `tcpl_plugin.nn`. B is the batch, C the classes,
D the backbone's width and S the image size. [examples/](../examples) has four whole scripts. This page is written from
the docstrings by `python docs/write_api.py`.
"""
# Each name, with the members that are shown.
SECTIONS = {
    "Training and using a run": {"train": "", "load": "", "Run": "classes model transform predict evaluate explain"}
    | {"Callback": "on_step on_log", "TcplError": "", "main": ""},
    "In your own loop": {
        "PrototypeClassifier": "attach extra_loss get_parameters explain save",
        **dict.fromkeys(["MemoryBankClassifier", "PrototypeMDDClassifier", "MemoryBankMDDClassifier"], ""),
        **dict.fromkeys(["ConsistencyPseudoLabeler", "register"], ""),
    },
    "Your own parts": {"Loss": "loss", "Head": "scores losses", "Options": ""}
    | dict.fromkeys(["register_loss", "register_head", "register_backbone"], ""),
    "Plain torch": dict.fromkeys(nn.__all__, ""),
}
DESCRIBED_BY_BASE = {"PrototypeClassifier": DropInClassifier, "PrototypeMDDClassifier": DropInMddClassifier}


def signature(thing: Any) -> str:
    if isinstance(thing, property) or thing in (Run, tcpl_plugin.TcplError, tcpl_plugin.Options):
        return ""
    whole = inspect.signature(thing)
    bare = [one.replace(annotation=one.empty) for one in whole.parameters.values() if one.name != "self"]
    return str(inspect.Signature(bare))


def markdown(docstring: str) -> str:
    text, _, example = inspect.cleandoc(docstring).partition("\n\nExample:\n")
    text, _, arguments = text.partition("\n\nArgs:\n")
    arguments = re.sub(r"^(\S+):", r"- `\1`:", textwrap.dedent(arguments), flags=re.MULTILINE).replace("\n    ", "\n  ")
    return "\n\n".join(filter(None, [text, arguments, example and f"```python\n{textwrap.dedent(example)}\n```"]))


def entry(name: str, members: str) -> list[str]:
    thing = Run if name == "Run" else getattr(nn if name in nn.__all__ else tcpl_plugin, name)
    parts = [f"### {name}", *[f"`{name}{signature(thing)}`"] * bool(signature(thing)), markdown(thing.__doc__)]
    parts += [markdown(DESCRIBED_BY_BASE[name].__doc__)] if name in DESCRIBED_BY_BASE else []
    for member in members.split():
        parts += [f"#### `.{member}{signature(getattr(thing, member))}`", markdown(getattr(thing, member).__doc__)]
    return parts


def page() -> str:
    parts = [OPENING.strip()]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *(part for name, members in names.items() for part in entry(name, members))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    FILE.write_text(page(), encoding="utf-8")
