"""From printed digits to handwritten ones: a domain shift that needs no download and no GPU."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from tcpl_plugin.data.digits import write_digits
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.run import load
from tcpl_plugin.runs.settings import stored
from tcpl_plugin.runs.train import train

PLAIN_STEPS = 1.5
"""The plain CDAN's steps, as a multiple of ours, which cost more."""
EXPLAINED_OF_A_CLASS = 3


class DemoResult(NamedTuple):
    plain_accuracy: float
    our_accuracy: float
    report: Path
    explanations: Path
    target: Path


def demo(out: Path, *, seed: int = 0, device: str = "auto", overwrite: bool = False) -> DemoResult:
    """`out` becomes the run of CDAN with our parts, with the images in `data` and some explanations in `why`."""
    folder = RunFolder(out)
    with folder.writing(replace=overwrite, advice=", or add --overwrite"):
        source, target = write_digits(out / "data")
    ours = train(source, target, out=out, recipe="demo", overwrite=overwrite, seed=seed, device=device)
    without_our_parts: dict[str, Any] = {"head": "linear", "pseudo_labels": False, "report": False}
    steps = round(PLAIN_STEPS * stored(folder.config).steps)
    with tempfile.TemporaryDirectory() as scratch:
        plain = train(source, target, out=scratch, recipe=folder.config, steps=steps, **without_our_parts)
    shown = [
        file for digit in sorted(target.glob("[0-9]")) for file in sorted(digit.glob("*.png"))[:EXPLAINED_OF_A_CLASS]
    ]
    load(out, device=device).explain(shown, out=out / "why")
    explanations = out / "why" / "index.html"
    return DemoResult(plain["target_accuracy"], ours["target_accuracy"], folder.report, explanations, target)
