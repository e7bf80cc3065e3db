"""Turning a head's evidence into explanations: for the report, `explain`, `suggest` and the drop-in classifiers."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import Box, in_pixels, open_image
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.data.views import Views, batches
from tcpl_plugin.heads.evidence import DOMAINS, SOURCE, TARGET, Evidence, with_evidence
from tcpl_plugin.heads.example_maps import hottest_boxes, pools_by_mean
from tcpl_plugin.report.explanation import Explanation, Picture, Rival, Term
from tcpl_plugin.runs.cited_maps import CitedMaps
from tcpl_plugin.runs.evidence_store import EvidenceStore
from tcpl_plugin.runs.model_file import ModelCard
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.passes import evaluating
from tcpl_plugin.utils.errors import TcplError, suggestion
from tcpl_plugin.utils.features import Features

WEAKEST_SHOWN = 2
WHOLE_INPUT = (0, 0, 1, 1)
Size = tuple[int, int]


class Citation(NamedTuple):
    """The training image behind an example, a prototype or a slot. The fields are those of a `Term`."""

    domain: str
    origin: Path
    picture: Picture
    labelled: bool


class Explainer:
    """Explains the answers of a classifier that takes images. `store` has the pictures that its head cites."""

    def __init__(self, classifier: Classifier, card: ModelCard, store: EvidenceStore) -> None:
        self.classifier, self.head, self.card, self.store = classifier, with_evidence(classifier.head), card, store
        self.names, self.preprocessing = card.classes.names, card.preprocessing
        self._origins = self.head.origins()
        self._cited_maps = CitedMaps(classifier, self.preprocessing, store)
        self._size = cache(lambda picture: open_image(picture).size)

    def explain(
        self,
        images: Domain,
        encoded: tuple[Classifier, Views],
        why_not: Sequence[str] = (),
        rivals: Sequence[Iterable[str | None]] = (),
    ) -> list[Explanation]:
        """`encoded` holds views of the images that have feature maps, and the classifier that takes them.

        Beside the runner-up's, each explanation has the evidence of the classes in `why_not`, and in its own entry of
        `rivals`. Only the winner and `why_not` get maps on their cited pictures, each of which must be encoded.
        """
        (classifier, views), asked, explanations = encoded, self.numbers(why_not), []
        number = {name: label for label, name in enumerate(self.names)}
        others = [[number[name] for name in names if name in number] for names in rivals] or [[]] * len(images)
        with evaluating(self.classifier):
            for indices in batches("explaining", views):
                rows, features = indices.tolist(), classifier.encode(views.clean(indices))
                explanations += self._batch(images.subset(rows), features, asked, [others[row] for row in rows])
        return explanations

    def numbers(self, names: Sequence[str]) -> list[int]:
        for name in names:
            if name not in self.names:
                raise TcplError(f"The run has no class '{name}' to ask about.{suggestion(name, self.names)}")
        return [self.names.index(name) for name in names]

    def citation(self, label: int, unit: int, spread: Tensor | None = None) -> Citation:
        """`spread` (H, W) is a map on the picture."""
        images, domains, boxes = self._origins
        key = int(domains[label, unit]), int(images[label, unit])
        file, box = self.store.picture(*key), None if boxes is None else boxes[label, unit]
        size, box = self._size(file), box if spread is None else hottest_boxes(spread[None, None])[0, 0]
        seen = self.preprocessing.seen(size)
        picture = Picture(file, seen, self.region(box, size), None if spread is None else spread.numpy())
        domain = DOMAINS[TARGET if key[1] in self.card.labelled_target else key[0]]
        return Citation(domain, self.store.original(*key), picture, key[0] == SOURCE)

    def region(self, box: Tensor | None, size: Size) -> Box | None:
        """From fractions of the model's input to those of the image. A box around everything marks nothing."""
        if box is None or tuple(edges := box.tolist()) == WHOLE_INPUT:
            return None
        return self.preprocessing.in_whole_image(edges, size)

    def _batch(
        self, images: Domain, features: Features, asked: list[int], others: list[list[int]]
    ) -> list[Explanation]:
        decision = self.classifier.decide(features, self.head(features))
        scores, winners = decision.scores, decision.scores.argmax(1)
        runners_up = scores.scatter(1, winners[:, None], -torch.inf).argmax(1).tolist()
        sizes = [open_image(path, images.scale).size for path in images.paths]
        weakest = self.head.weakest_evidence(features, winners, WEAKEST_SHOWN)
        explanations = []
        for row, (winner, runner_up) in enumerate(zip(winners.tolist(), runners_up, strict=True)):
            own, own_scores = Features(*(part[row, None] for part in features)), scores[row].float().cpu().numpy()
            labels = list(dict.fromkeys([winner, *asked, *others[row], runner_up]))
            terms = self._evidence(own, labels, sizes[row], with_cited_maps={winner, *asked})
            evidence, score = terms.pop(winner), float(own_scores[winner])
            explanations.append(
                Explanation(
                    path=images.paths[row],
                    label=self.card.classes.predicted_names[decision.labels[row]],
                    nearest=self.names[winner],
                    score=score,
                    confidence=float(decision.confidence[row]),
                    rest=score - sum(term.contribution for term in evidence),
                    evidence=evidence,
                    runner_up=self.names[runner_up],
                    scores=own_scores,
                    rivals={self.names[c]: Rival(float(own_scores[c]), found) for c, found in terms.items()},
                    weakest=[] if weakest is None else self._terms(_row(weakest, row), winner, sizes[row]),
                    seen=self.preprocessing.seen(sizes[row]),
                    exact_maps=all(term.picture.map is None for term in evidence) or pools_by_mean(own),
                    scale=images.scale,
                )
            )
        return explanations

    def _evidence(
        self, own: Features, labels: list[int], size: Size, with_cited_maps: Collection[int]
    ) -> dict[int, list[Term]]:
        """The terms of each of some classes, for one image."""
        classes = torch.tensor(labels, device=own.pooled.device)
        evidence = self.head.evidence(Features(*(part.expand(len(labels), *part.shape[1:]) for part in own)), classes)
        terms = {}
        for row, label in enumerate(labels):
            one = _row(evidence, slice(row, row + 1))
            cited = self._cited_maps(own, classes[row, None], one) if label in with_cited_maps else None
            terms[label] = self._terms(_row(one, 0), label, size, None if cited is None else cited[0].cpu())
        return terms

    def _terms(self, evidence: Evidence, label: int, size: Size, cited_maps: Tensor | None = None) -> list[Term]:
        """`evidence` is one image's, with no batch axis."""
        units, similarities, weights = (part.tolist() for part in evidence[:3])
        terms = []
        for position, (unit, similarity, weight) in enumerate(zip(units, similarities, weights, strict=True)):
            if unit == UNSET:
                continue
            region = self.region(None if evidence.boxes is None else evidence.boxes[position], size)
            terms.append(
                Term(
                    unit=unit,
                    similarity=similarity,
                    weight=weight,
                    contribution=similarity * weight,
                    box=None if region is None else in_pixels(region, *size),
                    region=region,
                    map=None if evidence.maps is None else evidence.maps[position].cpu().numpy(),
                    **self.citation(label, unit, None if cited_maps is None else cited_maps[position])._asdict(),
                )
            )
        return sorted(terms, key=lambda term: -term.contribution)


def _row(evidence: Evidence, row: int | slice) -> Evidence:
    return Evidence(*(None if part is None else part[row] for part in evidence))  # type: ignore[arg-type]
