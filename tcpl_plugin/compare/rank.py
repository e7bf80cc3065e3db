"""Ranking runs without the target's labels."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tcpl_plugin.data.domains import Data
from tcpl_plugin.evaluation.predictions import chances_of, predict
from tcpl_plugin.evaluation.validators import CONSENSUS, DEFAULT_VALIDATOR, FALLBACK, TOO_CLOSE, validate
from tcpl_plugin.evaluation.verdict import expected_accuracy
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils.errors import TcplError, bulleted

logger = logging.getLogger(__name__)


def rank_runs(
    runs: Sequence[Path],
    target: Data | None = None,
    validator: str = DEFAULT_VALIDATOR,
    device: str = "auto",
    data_root: Path | None = None,
    **reading: Any,
) -> list[dict[str, Any]]:
    """The runs and their snapshots, the most promising first, all judged on the first run's target.

    Where they tie, a run comes before its snapshots.
    """
    first = StoredRun(runs[0], device, data_root, **reading)
    domain, names = first.training_domain("target", target), sorted(first.card.classes.names)
    judged, chosen, referees = list[dict[str, Any]](), [], []
    for path in (path for run in runs for path in [run, *reversed(RunFolder(run).snapshots())]):
        stored = StoredRun(path, device)
        if sorted(stored.card.classes.names) != names:
            raise TcplError(f"{path} has other classes than {runs[0]}, so the two cannot be ranked together.")
        classifier, views = stored.encoded(domain)
        order = torch.tensor([*map(stored.card.classes.names.index, names), len(names)])
        judged.append({"run": str(path), **validate(classifier, views)})
        chosen.append(order.argsort()[torch.from_numpy(predict(classifier, views).classes)])
        if classifier.calibration is not None:
            referees.append(chances_of(classifier, views)[:, order])
    # All are judged by one consensus, the mean of those that the runs keep.
    for entry, predictions in zip(judged, chosen, strict=True) if referees else ():
        entry[CONSENSUS] = expected_accuracy(torch.stack(referees).mean(0), predictions) / 100
    if validator not in judged[0]:
        logger.warning("None of these runs keeps a consensus, so they are ranked by %s.", FALLBACK)
        validator = FALLBACK
    ranked = sorted(judged, key=lambda entry: -entry[validator])
    if close := [entry["run"] for entry in ranked[1:] if ranked[0][validator] - entry[validator] < TOO_CLOSE]:
        logger.warning(
            "The lead of %s is too close to trust. These may be as good:%s", ranked[0]["run"], bulleted(close)
        )
    return ranked
