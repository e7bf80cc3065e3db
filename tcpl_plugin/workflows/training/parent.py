"""Going on from a stored run, with or without its source."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from tcpl_plugin.config import Config
from tcpl_plugin.data.domains import Domain, read_domain
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.engine.labelling import Knowledge
from tcpl_plugin.engine.lineage import read_source_features
from tcpl_plugin.engine.passes import collect
from tcpl_plugin.errors import TcplError
from tcpl_plugin.heads import Head
from tcpl_plugin.heads.evidence import SOURCE, EvidenceHead
from tcpl_plugin.workflows.stored_run import StoredRun
from tcpl_plugin.workflows.task import Task


class Parent:
    def __init__(self, path: str | Path, device: str) -> None:
        self.run = StoredRun(path, device)
        self._labels, self.in_target = self._labelled_evidence(), set(self.run.card.labelled_target)

    def settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """What must differ from the run's own settings, which `given` may then change further."""
        config = self.run.config()
        kept = config.model_dump(include={"backbone", "pooled_output"})
        if "weights" in given or given.get("backbone", config.backbone) != config.backbone:
            raise TcplError(f"--from goes on with its run's own {config.backbone}. Leave out --backbone and --weights.")
        changes: dict[str, Any] = {
            "source": None,
            "weights": None,
            "image_size": config.image_size,
            "crop_fraction": config.crop_fraction,
        }
        changes |= {"test": None} if "target" in given else {}
        if given.get("source") is None:  # of all the methods, only this one needs no source
            changes |= {"alignment": "none", "pseudo_labels": True, "labeler": "consensus", "holdout": 0}
            changes |= {
                "prototype.guessed_evidence": len(set(self._labels.values())) < len(self.run.card.classes.names)
            }
        return changes | given | kept

    def task(self) -> Task:
        """The run's classes, and as a source its copies of the labelled images behind its evidence."""
        card, store = self.run.card, self.run.store
        store.check(self.run.classifier.head)
        paths = [store.picture(SOURCE, image) for image in self._labels]
        source = read_domain(paths) if paths else Domain(self.run.folder.path, [], [])
        source = replace(source, names=[card.classes.names[label] for label in self._labels.values()])
        originals = {path: store.original(SOURCE, image) for path, image in zip(paths, self._labels, strict=True)}
        labels = torch.tensor(list(self._labels.values()), dtype=torch.long)
        return Task(card.classes, source, source, labels, labels, originals=originals)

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
