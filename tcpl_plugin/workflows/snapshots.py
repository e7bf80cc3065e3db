"""Models from along the way, kept as runs, and ranking runs without the target's labels."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tcpl_plugin import ranks, recipes
from tcpl_plugin.data.domains import Data
from tcpl_plugin.engine.passes import anchor_head
from tcpl_plugin.engine.run_folder import RunFolder
from tcpl_plugin.errors import TcplError
from tcpl_plugin.evaluation.validators import DEFAULT_VALIDATOR, validate
from tcpl_plugin.methods.classifier import Classifier
from tcpl_plugin.workflows.finish import Trained, write_model
from tcpl_plugin.workflows.stored_run import StoredRun


def keep_snapshot_if_due(trained: Trained, folder: RunFolder, step: int) -> None:
    """A copy of the head is anchored, so that the snapshot can explain and training goes on undisturbed."""
    config, upkeep = trained.config, trained.upkeep
    if step not in {turn * config.steps // (config.snapshots + 1) for turn in range(1, config.snapshots + 1)}:
        return
    ranks.share_buffers(upkeep.classifier)
    head, snapshot = copy.deepcopy(trained.classifier.head), folder.snapshot(step)
    anchor_head(
        Classifier(upkeep.classifier.backbone, head), upkeep.source, upkeep.labels, upkeep.target, upkeep.store.labels
    )
    if ranks.rank() == 0:
        recipes.save(config, snapshot.config)
        snapshot.write_metrics({"steps": step, "target_accuracy": None})
        write_model(Classifier(trained.classifier.backbone, head), trained.card, trained.task, snapshot)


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
