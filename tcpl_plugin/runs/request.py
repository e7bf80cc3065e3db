"""From what a user asks for to settings and images, which may go on from an earlier run."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tcpl_plugin.backbones.own import name_of
from tcpl_plugin.config import recipes
from tcpl_plugin.config.settings import DATA_KEYS, Config, flattened, several, with_implied
from tcpl_plugin.data.datasets import in_memory, is_path, pieces
from tcpl_plugin.data.domains import Domain, Images, read_domain
from tcpl_plugin.labelers.proposal import AUTO
from tcpl_plugin.nn.head import SOURCE, EvidenceHead
from tcpl_plugin.nn.registry import HEADS
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.runs.records import StoredLabels, read_source_features
from tcpl_plugin.runs.settings import read_recipe
from tcpl_plugin.training.assembly import EarlierModel
from tcpl_plugin.training.task import ROLES, Label, Task, read_task
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.sampling import UNSET

logger = logging.getLogger(__name__)

OF_THE_BACKBONE = {"preprocessing", "image_size", "crop_fraction", "freeze_backbone", "tune", "text", "class_names"}
OF_THE_TASK = {*DATA_KEYS, *OF_THE_BACKBONE, "unknown", "class_shares"}
"""The settings that last when another recipe is named."""


class EarlierRun:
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
        paths = [store.picture(SOURCE, image) for image in images]
        labels = [self._labels[image] for image in images]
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
        head = self.run.classifier.head
        if not isinstance(head, EvidenceHead):
            return {}
        origins = head.origins()
        places = ((origins.images != UNSET) & (origins.domains == SOURCE)).nonzero().tolist()
        return dict(sorted((int(origins.images[label, slot]), label) for label, slot in places))


def resolve_request(recipe: str | Path | None, settings: dict[str, Any]) -> tuple[Config, EarlierRun | None]:
    """The final settings, and the run that --from names. No image is read."""
    objects = _in_memory(settings)
    given = flattened(settings | dict.fromkeys(objects))
    if "backbone" in given:
        given["backbone"] = name_of(given["backbone"])
    name, own = (None, {}) if recipe is None else read_recipe(recipe)
    asked = own | given
    heads = {key.partition(".")[0] for key in asked} & set(HEADS)
    head = heads.pop() if len(heads) == 1 else None
    parent = None
    if asked.get("from_run") is not None:
        parent = EarlierRun(asked["from_run"], asked.get("device", "auto"))
        config = parent.config(name, own, given, set(objects))
    else:
        name = name or recipes.DEFAULT_RECIPE
        implied = {"head": head} if head and name == recipes.DEFAULT_RECIPE else {}
        config = recipes.resolve(name, implied, own, given)
    if head not in (None, config.head):
        logger.warning("The head is %s, so the settings of %s are unused. Add --head %s.", config.head, head, head)
    if "labeler" in with_implied(given) and not config.pseudo_labels and "pseudo_labels" not in given:
        logger.warning("The labeler is unused, since this recipe has no pseudo-labels. Add --pseudo-labels on.")
    return config, parent


def read_request(config: Config, parent: EarlierRun | None, settings: dict[str, Any]) -> Task:
    """Runs among the labels give theirs first, and the files and objects are the new round."""
    objects = _in_memory(settings)
    earlier: dict[str, Label] = {}
    new = []
    for piece in [*several(config.labels), *pieces(objects.get("labels", []))]:
        if is_path(piece) and RunFolder(Path(piece)).is_run:
            earlier |= StoredLabels(RunFolder(Path(piece))).read()
        else:
            new.append(piece)
    lacks_source = not config.sources and "source" not in objects
    inherited = None if parent is None else parent.task(with_copies=lacks_source)
    return read_task(config, inherited, earlier, **objects | {"labels": new or None})


def _in_memory(settings: dict[str, Any]) -> dict[str, Images]:
    """The data that no configuration can name."""
    return {role: settings[role] for role in ROLES if in_memory(settings.get(role))}
