"""Explanations from a classifier in someone else's loop, through that loop's own transform."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from tcpl_plugin.data.domains import Domain, Images, read_domain
from tcpl_plugin.data.images import Box, Preprocessing, in_pixels, open_image, thumbnail
from tcpl_plugin.data.items import Item
from tcpl_plugin.data.views import batches
from tcpl_plugin.heads.evidence import with_evidence
from tcpl_plugin.report.explanation import Explanation, Picture, Term
from tcpl_plugin.runs.evidence_store import EvidenceStore
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.runs.writer import calibrated
from tcpl_plugin.tllib.attachment import Attachment
from tcpl_plugin.tllib.loop_data import TransformedViews
from tcpl_plugin.tllib.saving import card_of
from tcpl_plugin.training.passes import evaluating

UNCROPPED = Preprocessing(1, 1, (), ())
"""Under it, an `Explainer` gives regions in fractions of the model's input."""


class _LiveEvidence(EvidenceStore):
    """The training images themselves, in place of a run's copies."""

    def __init__(self, domains: list[Domain | None]) -> None:
        self.domains, self.sizes = domains, dict[Path, tuple[int, int]]()
        self._picture = cache(self._shrunk)

    def original(self, domain: int, image: int) -> Path:
        return Path(self.picture(domain, image))

    def picture(self, domain: int, image: int) -> Path:
        return self._picture(domain, image)

    def _shrunk(self, domain: int, image: int) -> Path:
        found = self.domains[domain]
        assert found is not None
        picture = Item.of([thumbnail(path := found.paths[image], found.scale)], 0, path)
        self.sizes[picture] = open_image(path, found.scale).size
        return picture


class LoopExplainer:
    def __init__(self, attachment: Attachment) -> None:
        with_evidence(attachment.method.classifier.head)
        self.data, self.config, training = attachment.data, attachment.config, attachment.concluded()
        self.device, self._evidence = training.device, _LiveEvidence([self.data.source, self.data.target])
        self.classifier = training.classifier
        if training.target is not None:
            self.classifier = calibrated(self.classifier, self.config, training)[0]
        self._explainer = Explainer(self.classifier, card_of(attachment, UNCROPPED), self._evidence)

    def explain(self, images: Images) -> list[Explanation]:
        domain = read_domain(images, known_scales=[(self.data.target or self.data.source).scale])
        views, explanations = TransformedViews(domain, self.data.transform, self.config, self.device), []
        with evaluating(self.classifier):
            for indices in batches("explaining", views):
                paths, encoded = (
                    [domain.paths[n] for n in indices.tolist()],
                    self.classifier.encode(views.clean(indices)),
                )
                explanations += self._explainer.explain(paths, encoded, domain.scale)
        return list(map(self._in_whole_images, explanations))

    def _in_whole_images(self, explanation: Explanation) -> Explanation:
        """What a transform crops away may depend on the picture's shape."""
        size = open_image(explanation.path, explanation.scale).size

        def carried(term: Term) -> Term:
            if term.region is None or term.picture.region is None:
                return term
            region, file = self._carried(term.region, size), term.picture.file
            picture = Picture(file, self._carried(term.picture.region, self._evidence.sizes[file]))
            return replace(term, region=region, box=in_pixels(region, *size), picture=picture)

        return replace(
            explanation,
            evidence=list(map(carried, explanation.evidence)),
            runner_up_evidence=list(map(carried, explanation.runner_up_evidence)),
            seen=self._carried(explanation.seen, size),
        )

    def _carried(self, box: Box, size: tuple[int, int]) -> Box:
        transform = self.data.transform
        if transform.is_stored_exactly and transform.preprocessing is not None:
            return transform.preprocessing.in_whole_image(box)
        seen = transform.seen(size)
        (left, right), (top, bottom) = (
            sorted(min(1, max(0, seen[axis] + edge * (seen[axis + 2] - seen[axis]))) for edge in box[axis::2])
            for axis in (0, 1)
        )
        return left, top, right, bottom
