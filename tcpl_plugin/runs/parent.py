"""Going on from a stored run, with or without its source."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tcpl_plugin.config import recipes
from tcpl_plugin.config.settings import DATA_KEYS, Config, flattened, several
from tcpl_plugin.data.datasets import pieces
from tcpl_plugin.data.domains import Domain, read_domain
from tcpl_plugin.labelers.proposal import AUTO
from tcpl_plugin.nn.heads.evidence import SOURCE, EvidenceHead
from tcpl_plugin.runs.lineage import read_source_features
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.assembly import EarlierModel
from tcpl_plugin.training.task import Task
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.sampling import UNSET

logger = logging.getLogger(__name__)

OF_THE_BACKBONE = {"preprocessing", "image_size", "crop_fraction", "freeze_backbone", "tune", "text", "class_names"}
OF_THE_TASK = {*DATA_KEYS, *OF_THE_BACKBONE, "unknown", "class_shares"}
"""The settings that last when another recipe is named."""


class Parent:
    """The run that --from names."""

    def __init__(self, path: str | Path, device: str) -> None:
        self.run = StoredRun(path, device)
        self._labels = self._labelled_evidence()

    def config(self, recipe: str | None, own: dict[str, Any], given: dict[str, Any], in_memory: set[str]) -> Config:
        """The run's own settings, or those of a shipped `recipe` on the run's data; changed by `own`, then `given`."""
        earlier, asked = self.run.config(), own | given
        if asked.get("weights") or asked.get("backbone", earlier.backbone) != earlier.backbone:
            raise TcplError(
                f"--from goes on with its run's own {earlier.backbone}. Leave out --backbone and --weights."
            )
        kept = flattened(earlier.model_dump(include=OF_THE_TASK if recipe else None, exclude={"trained_by"}))
        changes: dict[str, Any] = {"test": None, "class_shares": "unknown"} if "target" in asked else {}
        missing = [path for path in earlier.sources if not path.exists()]
        if "source" not in asked and (missing or not earlier.sources):
            where = f"no longer at {missing[0]}" if missing else "not on record"
            logger.warning("The run's source is %s, so it goes on without. To use it, give --source.", where)
            changes["source"] = None
        if not (kept | changes | asked)["source"] and "source" not in in_memory:  # only self-training needs none
            changes |= {"alignment": "none", "pseudo_labels": True, "labeler": AUTO, "holdout": 0}
            changes["prototype.guessed_evidence"] = len(set(self._labels.values())) < len(self.run.card.classes.names)
        fixed = earlier.model_dump(include={"backbone", "pooled_output"}) | {"weights": None}
        new = list(pieces(asked.get("labels") or []))
        if new or "labels" in in_memory or "labels" not in asked:  # an empty --labels leaves the earlier ones out
            fixed["labels"] = [*self._label_places(earlier), *new]
        return recipes.resolve(recipe or recipes.DEFAULT_RECIPE, kept, changes, own, given, fixed)

    def _label_places(self, config: Config) -> list[Path]:
        if self.run.folder.labels.is_file():
            return [self.run.folder.path]
        return [place for place in several(config.labels) if place.exists()]

    def task(self, with_copies: bool) -> Task:
        """What the run holds of its task. Its source is the run's copies of its evidence, if those are asked for."""
        card, store, record = self.run.card, self.run.store, self.run.target_record
        # Labelled target images come back with their labels, and would otherwise count twice.
        returning = card.labelled_target if self.run.folder.labels.is_file() else []
        images = [image for image in self._labels if with_copies and image not in returning]
        paths, labels = [store.picture(SOURCE, image) for image in images], [self._labels[image] for image in images]
        source = nothing = Domain(self.run.folder.path, [], [])
        if paths:
            store.check(self.run.classifier.head)
            source = replace(read_domain(paths), names=[card.classes.names[label] for label in labels])
        return Task(
            card.classes,
            replace(source, scale=card.scales["source"]),
            replace(nothing, scale=card.scales["target"]),
            torch.tensor(labels, dtype=torch.long),
            torch.empty(0),
            originals={path: store.original(SOURCE, image) for path, image in zip(paths, images, strict=True)},
            labelled_target=[position for position, image in enumerate(images) if image in card.labelled_target],
            trained_on=record.labelled,
            earlier_source=record.source,
            pruned=record.pruned,
        )

    def model(self) -> EarlierModel:
        run = self.run
        # The source-only baseline can be made again only from the backbone that it was made from.
        has_baseline = run.config().freeze_backbone and run.target_record.baseline_name == "source-only"
        features = read_source_features(run.folder.source_features)
        return EarlierModel(run.classifier, run.card.preprocessing, features, not has_baseline)

    def _labelled_evidence(self) -> dict[int, int]:
        """Each image's class, by its number in the run."""
        if not isinstance(head := self.run.classifier.head, EvidenceHead):
            return {}
        origins = head.origins()
        places = ((origins.images != UNSET) & (origins.domains == SOURCE)).nonzero().tolist()
        return dict(sorted((int(origins.images[label, slot]), label) for label, slot in places))
