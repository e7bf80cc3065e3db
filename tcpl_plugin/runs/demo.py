"""From printed digits to handwritten ones: a domain shift that needs no download and no GPU."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from tcpl_plugin.data.digits import write_digits
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.train import train


class DemoResult(NamedTuple):
    source_only_accuracy: float
    adapted_accuracy: float
    report: Path
    target: Path


def demo(out: Path, *, seed: int = 0, device: str = "auto", overwrite: bool = False) -> DemoResult:
    """`out` becomes the adapted run, with the images in its `data` folder. The baseline has the same schedule."""
    folder = RunFolder(out)
    with folder.writing(replace=overwrite, advice=", or add --overwrite"):
        source, target = write_digits(out / "data")
    adapted = train(source, target, out=out, recipe="demo", overwrite=overwrite, seed=seed, device=device)
    with tempfile.TemporaryDirectory() as scratch:
        baseline = train(
            source, target, out=scratch, recipe=folder.config, head="linear", pseudo_labels=False, report=False
        )
    return DemoResult(baseline["target_accuracy"], adapted["target_accuracy"], folder.report, target)
