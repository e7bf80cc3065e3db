"""Explanations from a classifier in someone else's loop, through that loop's own transform."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image

from tcpl_plugin.data.domains import Domain, Images, read_domain
from tcpl_plugin.data.images import open_image, thumbnail
from tcpl_plugin.data.items import Item
from tcpl_plugin.data.scaling import NO_SCALE
from tcpl_plugin.data.views import ImageViews
from tcpl_plugin.nn.heads.evidence import with_evidence
from tcpl_plugin.report.explanation import Explanation
from tcpl_plugin.runs.evidence_store import EvidenceStore
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.runs.finish import calibrated
from tcpl_plugin.tllib.datasets import LoopDataset, is_float, model_input
from tcpl_plugin.tllib.loop_data import InputViews, lazy_paths
from tcpl_plugin.tllib.saving import card_of
from tcpl_plugin.tllib.transforms import as_picture
from tcpl_plugin.utils.errors import TcplError

if TYPE_CHECKING:
    from tcpl_plugin.tllib.attachment import Attachment


class _LiveEvidence(EvidenceStore):
    """The training images themselves, in place of a run's copies."""

    def __init__(self, domains: list[Domain | Any]) -> None:
        def shrunk(domain: int, image: int) -> Path:
            return Item.of([thumbnail(path := domains[domain].paths[image], domains[domain].scale)], 0, path)

        self.picture = cache(shrunk)  # type: ignore[method-assign]

    def original(self, domain: int, image: int) -> Path:
        return Path(self.picture(domain, image))


class LoopExplainer:
    """Where it is not known what the transform crops away, pictures and boxes are those of the model's inputs."""

    def __init__(self, attachment: "Attachment") -> None:
        with_evidence(attachment.method.classifier.head)
        data, self.augment, self.device = attachment.data, attachment.config.augment, attachment.device
        source, side = data.source_dataset, data.picturing.size
        if data.preprocessing is None and (source.val_transform is None or source.input(0).shape[1:] != (side, side)):
            raise TcplError("To explain, give `project` or `attach` a validation transform that makes a square.")
        training = attachment.concluded(data)
        self.data, self.classifier = data, training.classifier
        if training.target is not None:
            self.classifier = calibrated(self.classifier, data.picturing, attachment.config, training)[0]
        evidence = _LiveEvidence([data.source, data.target])
        self._explainer = Explainer(self.classifier, card_of(attachment, data), evidence)

    def explain(self, images: Images) -> list[Explanation]:
        data, source = self.data, self.data.source_dataset
        given = read_domain(images, known_scales=[(data.target or data.source).scale])
        if data.preprocessing is not None:
            views = ImageViews(given.paths, data.preprocessing.scaled(given.scale), self.augment, self.device, 0)
            return self._explainer.explain(given, (self.classifier, views))

        def read(index: int) -> torch.Tensor:
            return model_input(source.val_transform, _as_item_of(source, open_image(given.paths[index], given.scale)))

        paths = lazy_paths(lambda index: as_picture(read(index), data.picturing), given.paths)
        inputs = InputViews(read, range(len(paths)), data.picturing, self.augment, self.device)
        return self._explainer.explain(replace(given, paths=paths, scale=NO_SCALE), (self.classifier, inputs))


def _as_item_of(dataset: LoopDataset, picture: Image.Image) -> Any:
    """An RGB picture as the kind of image that the dataset gives its transform."""
    if isinstance(example := dataset.examples[0], Image.Image) or dataset.gives_inputs:
        return picture
    pixels = np.array(picture.convert("L") if example.ndim == 2 else picture)
    pixels = (pixels / 255).astype(np.float32) if is_float(example) else pixels
    return torch.from_numpy(pixels).movedim(-1, 0 if pixels.ndim == 3 else -1) if torch.is_tensor(example) else pixels
