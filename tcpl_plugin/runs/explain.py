"""Turning a head's evidence into explanations."""

from collections.abc import Sequence
from pathlib import Path

import torch

from tcpl_plugin.data.images import in_pixels, open_image
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.data.scaling import NO_SCALE, Scale
from tcpl_plugin.evaluation.faithfulness import contributions
from tcpl_plugin.evaluation.neighbours import Neighbours
from tcpl_plugin.heads.evidence import DOMAINS, SOURCE, TARGET, Evidence, with_evidence
from tcpl_plugin.report.cases import Illustrations
from tcpl_plugin.report.explanation import Explanation, Picture, Term
from tcpl_plugin.runs.evidence_store import EvidenceStore
from tcpl_plugin.runs.model_file import ModelCard
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.utils.features import Features

WEAKEST_SHOWN = 2
MATCHES_KEPT = 3
"""A card shows two, and passes over its own image."""


class Explainer:
    def __init__(self, classifier: Classifier, card: ModelCard, store: EvidenceStore) -> None:
        self.classifier, self.head, self.card, self.store = classifier, with_evidence(classifier.head), card, store
        self.names, self.preprocessing = card.classes.names, card.preprocessing
        self._origins = [None if part is None else part.cpu() for part in self.head.origins()]

    def unit_picture(self, label: int, unit: int) -> tuple[str, Path, Picture, bool]:
        """The image behind a prototype or slot: its domain, original path and copy, and if a person gave its class."""
        images, domains, boxes = self._origins
        assert images is not None
        assert domains is not None
        key = int(domains[label, unit]), int(images[label, unit])
        region = None if boxes is None else self.preprocessing.in_whole_image(boxes[label, unit].tolist())
        domain = DOMAINS[TARGET if key[1] in self.card.labelled_target else key[0]]
        return domain, self.store.original(*key), Picture(self.store.picture(*key), region), key[0] == SOURCE

    def illustrations(self, nearest: Neighbours, paths: Sequence[Path]) -> Illustrations:
        def matches(name: str, unit: int) -> list[Picture]:
            label, pictures = self.names.index(name), []
            for rank in nearest.similarity[:MATCHES_KEPT, label, unit].isfinite().nonzero()[:, 0].tolist():
                box = None if nearest.boxes is None else nearest.boxes[rank, label, unit].tolist()
                region = None if box is None else self.preprocessing.in_whole_image(box)
                pictures.append(Picture(paths[int(nearest.images[rank, label, unit])], region))
            return pictures

        return matches

    @torch.no_grad()
    def explain(self, paths: Sequence[Path], encoded: Features, scale: Scale = NO_SCALE) -> list[Explanation]:
        scores, labels, confidences, _ = self.classifier.decide(encoded, self.head(encoded))
        winners = scores.argmax(1)
        runners_up = scores.scatter(1, winners[:, None], -torch.inf).argmax(1)
        for_winner, for_runner_up = self.head.evidence(encoded, winners), self.head.evidence(encoded, runners_up)
        weakest = self.head.weakest_evidence(encoded, winners, WEAKEST_SHOWN)
        explanations = []
        for row, (path, winner, runner_up) in enumerate(zip(paths, winners.tolist(), runners_up.tolist(), strict=True)):
            size = open_image(path, scale).size
            evidence, score = self._terms(for_winner, row, winner, size), float(scores[row, winner])
            explanations.append(
                Explanation(
                    path=path,
                    label=self.card.classes.predicted_names[labels[row]],
                    nearest=self.names[winner],
                    score=score,
                    confidence=float(confidences[row]),
                    rest=score - sum(term.contribution for term in evidence),
                    evidence=evidence,
                    runner_up=self.names[runner_up],
                    runner_up_score=float(scores[row, runner_up]),
                    runner_up_evidence=self._terms(for_runner_up, row, runner_up, size),
                    weakest=[] if weakest is None else self._terms(weakest, row, winner, size),
                    seen=self.preprocessing.in_whole_image((0, 0, 1, 1)),
                    scale=scale,
                )
            )
        return explanations

    def _terms(self, evidence: Evidence, row: int, label: int, size: tuple[int, int]) -> list[Term]:
        own = Evidence(*(None if part is None else part[row].cpu() for part in evidence))  # type: ignore[arg-type]
        columns = (own.units, own.similarity, own.weight, contributions(own))
        terms = []
        for position, (unit, *numbers) in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
            if unit != UNSET:
                region = None if own.boxes is None else self.preprocessing.in_whole_image(own.boxes[position].tolist())
                box = None if region is None else in_pixels(region, *size)
                spread = None if own.maps is None else own.maps[position].numpy()
                similarity, weight, contribution = numbers
                domain, origin, picture, labelled = self.unit_picture(label, unit)
                terms.append(
                    Term(unit, similarity, weight, contribution, domain, origin, picture, box, region, spread, labelled)
                )
        return sorted(terms, key=lambda term: -term.contribution)
