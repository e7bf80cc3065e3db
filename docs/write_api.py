"""Writes api.md from the public API's docstrings: python docs/write_api.py"""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import tcpl_plugin
from tcpl_plugin import labelers, nn
from tcpl_plugin.runs.run import Run

FILE = Path(__file__).with_name("api.md")
OPENING = """# Python API

These names are in `tcpl_plugin`, unless a section says otherwise. B is the batch, C the classes and D the backbone's
width. [examples/](../examples) has whole scripts. This page is written from the docstrings by
`python docs/write_api.py`.
"""
LABELERS = "source_only label_propagation selective_pseudo_labeling clustering committee"
# Each section's module and its names.
SECTIONS = {
    "Training and using a run": (tcpl_plugin, "train load Run Callback TcplError main"),
    "In your own loop": (
        tcpl_plugin,
        "DropInClassifier DropInMDDClassifier PrototypeClassifier PrototypeMDDClassifier MemoryBankClassifier "
        "MemoryBankMDDClassifier ConsistencyPseudoLabeler PseudoLabeler Preprocessing register",
    ),
    "Your own parts": (
        tcpl_plugin,
        "register_labeler Head register_head Loss register_loss Options register_backbone",
    ),
    "Labelling features": (tcpl_plugin, "pseudo_label"),
    "The labelers": (labelers, LABELERS),
    "Plain torch": (nn, " ".join(sorted(set(nn.__all__) - set(tcpl_plugin.__all__)))),
}
MEMBERS = {
    "Run": "classes model transform predict evaluate explain figure",
    "Callback": "on_step on_log",
    "DropInClassifier": "extra_loss project get_parameters explain save attach",
    "ConsistencyPseudoLabeler": "forward augment_source accepted_counts",
    "Loss": "loss",
    "Head": "scores losses",
}


def signature(thing: Any) -> str:
    if isinstance(thing, property) or thing in (Run, tcpl_plugin.TcplError, tcpl_plugin.Options):
        return ""
    whole = inspect.signature(thing)
    bare = [one.replace(annotation=one.empty) for one in whole.parameters.values() if one.name != "self"]
    return str(inspect.Signature(bare))


def markdown(docstring: str) -> str:
    text, _, example = inspect.cleandoc(docstring).partition("\n\nExample:\n")
    text, _, reference = text.partition("\n\nReference:\n")
    text, _, result = text.partition("\n\nReturns:\n")
    text, _, arguments = text.partition("\n\nArgs:\n")
    result = result and f"Returns: {textwrap.dedent(result)}"
    reference = reference and f"Reference: {textwrap.dedent(reference)}"
    arguments = re.sub(r"^(\S+):", r"- `\1`:", textwrap.dedent(arguments), flags=re.MULTILINE).replace("\n    ", "\n  ")
    return "\n\n".join(
        filter(None, [text, arguments, result, reference, example and f"```python\n{textwrap.dedent(example)}\n```"])
    )


def entry(name: str, thing: Any) -> list[str]:
    if thing.__name__ != name:
        return [f"### {name}", f"Another name for `{thing.__name__}`."]
    parts = [f"### {name}", *[f"`{name}{signature(thing)}`"] * bool(signature(thing)), markdown(thing.__doc__)]
    for member in MEMBERS.get(name, "").split():
        parts += [f"#### `.{member}{signature(getattr(thing, member))}`", markdown(getattr(thing, member).__doc__)]
    return parts


def page() -> str:
    parts = [OPENING.strip()]
    for title, (module, names) in SECTIONS.items():
        parts += [f"## {title}", *[f"These are in `{module.__name__}`."] * (module is not tcpl_plugin)]
        for name in names.split():
            parts += entry(name, Run if name == "Run" else getattr(module, name))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    FILE.write_text(page(), encoding="utf-8")
