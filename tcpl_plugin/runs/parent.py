"""Going on from a stored run, with or without its source."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from tcpl_plugin.config import recipes
from tcpl_plugin.config.settings import DATA_KEYS, Config, several
from tcpl_plugin.data.datasets import pieces
from tcpl_plugin.data.domains import Domain, read_domain
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.data.scaling import NO_SCALE
from tcpl_plugin.heads import Head
from tcpl_plugin.heads.evidence import SOURCE, EvidenceHead
from tcpl_plugin.runs.lineage import read_source_features
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.labelling import Knowledge
from tcpl_plugin.training.passes import collect
from tcpl_plugin.training.task import Inheritance, Task
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.formats import FORMAT

logger = logging.getLogger(__name__)

OF_THE_TASK = {*DATA_KEYS, "image_size", "crop_fraction", "freeze_backbone", "tune", "unknown", "text", "class_names"}
"""The settings that last when another recipe is named."""


class Parent:
    def __init__(self, path: str | Path, device: str) -> None:
        self.run = StoredRun(path, device)
        self._labels, self.in_target = self._labelled_evidence(), set(self.run.card.labelled_target)

    def config(self, recipe: str | Path | None, given: dict[str, Any], objects: dict[str, Any], version: int) -> Config:
        """The run's own settings, or those of `recipe` on the run's data, changed by `given`."""
        config = self.run.config()
        if recipe is not None:
            given = {key: value for key, value in recipes.stated(recipe).items() if key in OF_THE_TASK} | given
        if given.get("weights") or given.get("backbone", config.backbone) != config.backbone:
            raise TcplError(f"--from goes on with its run's own {config.backbone}. Leave out --backbone and --weights.")
        given, changes = given | dict.fromkeys(objects), config.model_dump(include=OF_THE_TASK)
        changes |= {"source": None, "weights": None}
        changes |= {"test": None} if "target" in given else {}
        if given.keys() & {"tune", "freeze_backbone"}:
            del changes["freeze_backbone"]
            changes["tune"] = None
        if given.get("source") is None and "source" not in objects:  # of all the methods, only this one needs none
            changes |= {"alignment": "none", "pseudo_labels": True, "labeler": "consensus", "holdout": 0}
            changes |= {
                "prototype.guessed_evidence": len(set(self._labels.values())) < len(self.run.card.classes.names)
            }
        kept = config.model_dump(include={"backbone", "pooled_output"})
        new = [Path(os.path.abspath(Path(piece).expanduser())) for piece in pieces(given.get("labels") or [])]
        if new or "labels" in objects or "labels" not in given:  # an empty --labels leaves the earlier ones out
            kept["labels"] = [*(file for file in self._label_files(config) if file not in new), *new]
        return recipes.resolve(recipe or self.run.folder.config, changes | given | kept, version=version)

    def inheritance(self) -> Inheritance:
        card, store = self.run.card, self.run.store
        store.check(self.run.classifier.head)
        paths = [store.picture(SOURCE, image) for image in self._labels]
        source = read_domain(paths) if paths else Domain(self.run.folder.path, [], [])
        scales = {role: self.run.scales(role) if card.scales else [NO_SCALE] for role in ("source", "target")}
        names: list[str | None] = [card.classes.names[label] for label in self._labels.values()]
        originals = {path: store.original(SOURCE, image) for path, image in zip(paths, self._labels, strict=True)}
        source = replace(source, names=names, scale=scales["source"][0])
        return Inheritance(card.classes, source, originals, scales, self.run.target_record)

    def _label_files(self, config: Config) -> list[Path]:
        if gone := [str(file) for file in several(config.labels) if not file.exists()]:
            logger.warning("The earlier run's labels are not here, so it goes on without them:%s", bulleted(gone))
        return [file for file in several(config.labels) if file.exists()]

    def labelled_target(self) -> list[int]:
        """Which images of that source are of the target's domain."""
        return [position for position, image in enumerate(self._labels) if image in self.in_target]

    def backbone(self, config: Config) -> Any:
        """Seeds torch, so that whatever is built next starts from the new run's seed."""
        torch.manual_seed(config.seed)
        return self.run.classifier.backbone.requires_grad_().train()

    def informed(self, knowledge: Knowledge, task: Task) -> Knowledge:
        """With the source's stored features or, failing those, with the model's own opinion of the target."""
        if (source := read_source_features(self.run.folder.source_features)) is not None:
            return replace(knowledge, source=source)
        classifier, views = self.run.encoded(task.target)
        (chances,) = collect(
            "predicting", classifier, views, lambda encoded: [classifier.head.probabilities(classifier.head(encoded))]
        )
        return replace(
            knowledge,
            source_only=F.pad(chances, (0, len(task.classes.names) - chances.shape[1])).clamp(min=1e-12).log(),
        )

    def warm_start(self, head: Head, config: Config) -> None:
        """Copy what the two heads share. A new class keeps its fresh weights, and the evidence is chosen anew."""
        earlier = self.run.classifier.head
        if (config.head, head.features_dim) != (self.run.card.head, earlier.features_dim):
            return
        stored, learned = earlier.state_dict(), dict(head.named_parameters())
        for name, values in head.state_dict().items():
            if name in stored and (name in learned or "running_" in name) and values.ndim == stored[name].ndim:
                shared = tuple(map(slice, map(min, values.shape, stored[name].shape)))
                values[shared] = stored[name][shared]

    def _labelled_evidence(self) -> dict[int, int]:
        """Each image's class, by its number in the run."""
        if not isinstance(head := self.run.classifier.head, EvidenceHead):
            return {}
        origins = head.origins()
        places = ((origins.images != UNSET) & (origins.domains == SOURCE)).nonzero().tolist()
        return dict(sorted((int(origins.images[label, unit]), label) for label, unit in places))


def with_parent(
    recipe: str | Path | None, settings: dict[str, Any], objects: dict[str, Any], version: int = FORMAT
) -> tuple[Config, Parent | None]:
    """The configuration, and the run that it goes on from. `objects` are the data that is in memory."""
    if (earlier := settings.get("from_run")) is not None:
        parent = Parent(earlier, settings.get("device", "auto"))
        return parent.config(recipe, settings, objects, version), parent
    config = recipes.resolve(recipe or recipes.DEFAULT_RECIPE, settings | dict.fromkeys(objects), version=version)
    return config, None if config.from_run is None else Parent(config.from_run, config.device)
