"""Ranking runs by labelled images that none of them was trained on."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tcpl_plugin.data.domains import Data
from tcpl_plugin.evaluation.predictions import predict
from tcpl_plugin.evaluation.verdict import measure_gain_on_sample
from tcpl_plugin.runs.checking import draw_of, keys_of, trained_on
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.sampling import UNSET

logger = logging.getLogger(__name__)


def rank_runs(runs: Sequence[Path], target: Data | None = None, **opening: Any) -> list[dict[str, Any]]:
    """The runs, each with its `accuracy` on the same `images`, the best first.

    Args:
        runs: Their folders.
        target: Labelled images. By default the first run's test, or else its target.
        **opening: As for `StoredRun`.
    """
    first = StoredRun(runs[0], **opening)
    target = target or first.config().test
    domain = first.training_domain("target") if target is None else first.read(target)
    right, usable = [], np.ones(len(domain), bool)
    for path in runs:
        run = StoredRun(path, **opening)
        if sorted(run.card.classes.names) != sorted(first.card.classes.names):
            raise TcplError(f"{path} has other classes than {runs[0]}, so the two cannot be ranked together.")
        truth = run.card.classes.labels(domain).numpy()
        draw = draw_of(run.target_record, domain)
        usable &= (draw.random | draw.plain) & (truth != UNSET) & ~trained_on(run.target_record, keys_of(domain))
        if not usable.any():
            raise TcplError(
                f"Only labels can tell which run is better, and {domain.origin} has none that are a fair sample and "
                f"were not trained on. Fill in the sheet of `tcpl suggest {runs[0]} --random --count 50 --out "
                "check.csv`, and give it as --labels."
            )
        right.append(predict(*run.encoded(domain)).classes == truth)
    marks = np.stack(right)[:, usable].astype(int)
    best, *others = order = np.argsort(-marks.sum(1), kind="stable").tolist()
    leads = {runs[n]: measure_gain_on_sample(marks[n], marks[best], np.ones_like(marks[n])) for n in others}
    close = [str(path) for path, lead in leads.items() if lead["verdict"] != "helped"]
    if close:
        logger.warning(
            "The lead of %s is too close to trust, and the labels that chose it flatter it: measure it on a fresh "
            "sample. These may be as good:%s",
            *(runs[best], bulleted(close)),
        )
    return [{"run": str(runs[n]), "accuracy": 100 * float(marks[n].mean()), "images": marks.shape[1]} for n in order]
