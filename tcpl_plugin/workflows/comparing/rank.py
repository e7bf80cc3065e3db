"""Ranking runs without the target's labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tcpl_plugin.data.domains import Data
from tcpl_plugin.engine.run_folder import RunFolder
from tcpl_plugin.errors import TcplError
from tcpl_plugin.evaluation.validators import DEFAULT_VALIDATOR, validate
from tcpl_plugin.workflows.stored_run import StoredRun


def rank_runs(
    runs: Sequence[Path],
    target: Data | None = None,
    validator: str = DEFAULT_VALIDATOR,
    device: str = "auto",
    data_root: Path | None = None,
    **reading: Any,
) -> list[dict[str, Any]]:
    """The runs and their snapshots, the most promising first, all judged on the first run's target."""
    first = StoredRun(runs[0], device, data_root, **reading)
    domain, judged = first.training_domain("target", target), []
    for path in (path for run in runs for path in [*RunFolder(run).snapshots(), run]):
        stored = StoredRun(path, device)
        if sorted(stored.card.classes.names) != sorted(first.card.classes.names):
            raise TcplError(f"{path} has other classes than {runs[0]}, so the two cannot be ranked together.")
        judged.append({"run": str(path), **validate(*stored.encoded(domain))})
    return sorted(judged, key=lambda entry: -entry[validator])
