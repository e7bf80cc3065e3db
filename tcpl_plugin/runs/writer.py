"""The one place where a usable run is written: after training, after pruning, and from tllib."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tcpl_plugin.config.settings import Config
from tcpl_plugin.runs import settings
from tcpl_plugin.runs.evidence_store import EvidenceStore
from tcpl_plugin.runs.folder import RUN_OUTPUT, RunFolder
from tcpl_plugin.runs.labels import StoredLabels
from tcpl_plugin.runs.lineage import TargetRecord, write_source_features
from tcpl_plugin.runs.model_file import ModelCard, save_model
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.given_labels import Labels
from tcpl_plugin.utils.formats import FORMAT


@dataclass(frozen=True)
class RunContents:
    config: Config
    classifier: Classifier
    card: ModelCard
    metrics: dict[str, Any]
    fill_evidence: Callable[[EvidenceStore], None]
    """Puts the pictures that the head points to in the new run's store."""
    record: TargetRecord | None = None
    source_features: tuple[Tensor, Tensor] | None = None
    labels: Labels | None = None
    """Another run's, with their copies. Training stores its own before its first step."""
    log: list[dict[str, Any]] | None = None


def write_run(folder: RunFolder, contents: RunContents) -> None:
    """Call it within `folder.writing`. A config.yaml that is there stays, since its user may have edited it."""
    StoredLabels(folder).write(contents.labels or {})
    if not folder.config.exists():
        settings.save(contents.config, folder)
    if contents.log is not None:
        folder.write_log(contents.log)
    contents.fill_evidence(EvidenceStore(folder.evidence))
    if contents.source_features is not None:
        write_source_features(folder.source_features, *contents.source_features)
    if contents.record is not None:
        contents.record.write(folder.target_record)
    RUN_OUTPUT.write_text(folder.metrics, json.dumps(contents.metrics | {"format": FORMAT}, indent=2) + "\n")
    save_model(folder.model, contents.classifier, contents.card)  # last, since it marks a run as usable
