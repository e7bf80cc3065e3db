"""Explanations from a classifier in someone else's loop, through that loop's own transform."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from torch import Tensor

from tcpl_plugin.data.domains import Domain, Images, read_domain
from tcpl_plugin.data.images import Preprocessing, open_image, thumbnail
from tcpl_plugin.data.items import Item
from tcpl_plugin.data.scaling import NO_SCALE
from tcpl_plugin.data.views import ImageViews, Views
from tcpl_plugin.heads.evidence import with_evidence
from tcpl_plugin.report.explanation import Explanation
from tcpl_plugin.runs.evidence_store import EvidenceStore
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.runs.finish import calibrated
from tcpl_plugin.tllib.attachment import Attachment
from tcpl_plugin.tllib.datasets import Pictures
from tcpl_plugin.tllib.loop_data import LoopData
from tcpl_plugin.tllib.saving import card_of
from tcpl_plugin.tllib.transforms import TransformedViews, as_item_of, model_input
from tcpl_plugin.utils.errors import TcplError


class _LiveEvidence(EvidenceStore):
    """The training images themselves, in place of a run's copies."""

    def __init__(self, domains: list[Domain | None]) -> None:
        self.domains, self._picture = domains, cache(self._shrunk)

    def original(self, domain: int, image: int) -> Path:
        return Path(self.picture(domain, image))

    def picture(self, domain: int, image: int) -> Path:
        return self._picture(domain, image)

    def _shrunk(self, domain: int, image: int) -> Path:
        found = self.domains[domain]
        assert found is not None
        return Item.of([thumbnail(path := found.paths[image], found.scale)], 0, path)


class LoopExplainer:
    """Where it is not known what the transform crops away, pictures and boxes are those of the model's inputs."""

    def __init__(self, attachment: Attachment) -> None:
        with_evidence(attachment.method.classifier.head)
        data = self.data = attachment.data
        preprocessing = data.preprocessing or _of_pictured_inputs(data)
        self.config, training = attachment.config, attachment.concluded(data)
        self.device, self.classifier = training.device, training.classifier
        if training.target is not None:
            self.classifier = calibrated(self.classifier, preprocessing, self.config, training)[0]
        card, evidence = card_of(attachment, data, preprocessing), _LiveEvidence([data.source, data.target])
        self._explainer = Explainer(self.classifier, card, evidence)

    def explain(self, images: Images) -> list[Explanation]:
        domain, views = self._views(read_domain(images, known_scales=[(self.data.target or self.data.source).scale]))
        return self._explainer.explain(domain, (self.classifier, views))

    def _views(self, domain: Domain) -> tuple[Domain, Views]:
        data, augment = self.data, self.config.augment
        if data.preprocessing is not None:
            return domain, ImageViews(domain.paths, data.preprocessing.scaled(domain.scale), augment, self.device, 0)

        def read(index: int) -> Tensor:
            picture = open_image(domain.paths[index], domain.scale)
            return model_input(data.transform, as_item_of(data.source_dataset, picture))

        pictures = Pictures(lambda index: data.levels.picture(read(index)))
        paths: list[Path] = [Item.of(pictures, index, path) for index, path in enumerate(domain.paths)]
        views = TransformedViews(read, len(paths), data.levels, augment, self.device)
        return replace(domain, paths=paths, scale=NO_SCALE), views


def _of_pictured_inputs(data: LoopData) -> Preprocessing:
    """From the pictures of a transform's results back to those results."""
    _, channels, height, width = data.example_inputs.shape
    if data.transform is None or (channels, height) != (3, width):
        raise TcplError("To explain, give `attach` a validation transform from an image to a square of three channels.")
    low, span = (part.flatten() for part in data.levels)
    return Preprocessing(width, width, tuple((-low / span).tolist()), tuple((1 / span).tolist()))
