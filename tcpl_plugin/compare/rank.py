"""Ranking runs without the target's labels."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tcpl_plugin.data.domains import Data
from tcpl_plugin.evaluation.validators import DEFAULT_VALIDATOR, FALLBACK, TOO_CLOSE, validate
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
    judged = list[dict[str, Any]]()
    for path in (path for run in runs for path in [run, *reversed(RunFolder(run).snapshots())]):
        stored = StoredRun(path, device)
        if sorted(stored.card.classes.names) != names:
            raise TcplError(f"{path} has other classes than {runs[0]}, so the two cannot be ranked together.")
        classifier, views = stored.encoded(domain)
        judged.append({"run": str(path), **validate(classifier, views)})
    if validator not in judged[0]:
        validator = FALLBACK
    ranked = sorted(judged, key=lambda entry: -entry[validator])
    if close := [entry["run"] for entry in ranked[1:] if ranked[0][validator] - entry[validator] < TOO_CLOSE]:
        logger.warning(
            "The lead of %s is too close to trust. These may be as good:%s", ranked[0]["run"], bulleted(close)
        )
    return ranked
