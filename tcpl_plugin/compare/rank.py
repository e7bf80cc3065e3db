"""Ranking runs by labelled images that none of them was trained on."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tcpl_plugin.data.domains import Data
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.evaluation.draws import read_draw
from tcpl_plugin.evaluation.predictions import predict
from tcpl_plugin.evaluation.verdict import measure_gain_on_sample
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils.errors import TcplError, bulleted

logger = logging.getLogger(__name__)


def rank_runs(runs: Sequence[Path], target: Data | None = None, **opening: Any) -> list[dict[str, Any]]:
    """The runs and their snapshots, each with its `accuracy` on the same `images`, the best first.

    Where they tie, a run comes before its snapshots.

    Args:
        target: Labelled images. By default the first run's test, or else its target.
        **opening: As for `StoredRun`.
    """
    first = StoredRun(runs[0], **opening)
    target = target or first.config().test
    domain = first.training_domain("target") if target is None else first.read(target)
    draw = read_draw(domain)
    judged = (draw.random | ~draw.stated) & np.array([name is not None for name in domain.names])
    _check_labels(judged, domain.origin, runs[0])
    domain, paths = domain.subset(np.flatnonzero(judged).tolist()), _with_snapshots(runs)
    right, taught = [], np.zeros(len(domain), bool)
    for path in paths:
        stored = StoredRun(path, **opening)
        if sorted(stored.card.classes.names) != sorted(first.card.classes.names):
            raise TcplError(f"{path} has other classes than {runs[0]}, so the two cannot be ranked together.")
        truth = stored.card.classes.labels(domain).numpy()
        taught |= np.array(stored.target_record.were_labelled(domain.digests)) | (truth == UNSET)
        _check_labels(~taught, domain.origin, runs[0])
        right.append(predict(*stored.encoded(domain)).classes == truth)
    marks = np.stack(right)[:, ~taught]
    best, *others = order = np.argsort(-marks.sum(1), kind="stable").tolist()
    if close := [str(paths[other]) for other in others if not _is_ahead(marks[best], marks[other])]:
        logger.warning("The lead of %s is too close to trust. These may be as good:%s", paths[best], bulleted(close))
    return [{"run": str(paths[n]), "accuracy": 100 * float(marks[n].mean()), "images": marks.shape[1]} for n in order]


def _with_snapshots(runs: Sequence[Path]) -> list[Path]:
    return [path for run in runs for path in [run, *reversed(RunFolder(run).snapshots())]]


def _is_ahead(right: np.ndarray, others_right: np.ndarray) -> bool:
    return (
        measure_gain_on_sample(others_right.astype(int), right.astype(int), np.ones(len(right)))["verdict"] == "helped"
    )


def _check_labels(usable: np.ndarray, origin: Path, run: Path) -> None:
    if not usable.any():
        raise TcplError(
            f"Only labels can tell which run is better, and {origin} has none that are a fair sample and were not "
            f"trained on. Fill in the sheet of `tcpl suggest {run} --random --count 50 --out check.csv`, and give it "
            "as --labels."
        )
