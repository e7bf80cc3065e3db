"""Turning a head's evidence into explanations: for the report, `explain`, `suggest` and the drop-in classifiers."""

from collections.abc import Iterable, Sequence
from functools import cache, cached_property, lru_cache

import torch
from torch import Tensor

from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import Box, image_size, in_pixels
from tcpl_plugin.data.scaling import NO_SCALE
from tcpl_plugin.data.views import Views, batches
from tcpl_plugin.evaluation.explanations import contrast_maps
from tcpl_plugin.nn.examples import ExampleHead
from tcpl_plugin.nn.head import DOMAINS, SOURCE, TARGET, Evidence, with_evidence
from tcpl_plugin.nn.memory import EVEN_SIMILARITY, MemoryHead
from tcpl_plugin.nn.patches import hottest_boxes, pools_by_mean
from tcpl_plugin.report.explanation import Contrast, Explanation, Picture, Rival, Term
from tcpl_plugin.runs.records import EvidenceStore
from tcpl_plugin.training.classifier import Classifier, ModelCard
from tcpl_plugin.training.encoding import cached_encode
from tcpl_plugin.training.passes import collect, evaluating
from tcpl_plugin.utils.errors import TcplError, suggestion
from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.sampling import UNSET

WEAKEST_SHOWN = 2
PICTURES_REMEMBERED = 512
WHOLE_INPUT = (0, 0, 1, 1)
Size = tuple[int, int]


def citations(classifier: Classifier, views: Views, indices: Tensor | None = None) -> tuple[Tensor, Evidence]:
    """Each image's best class, and that class's evidence without the maps."""
    head = with_evidence(classifier.head)

    def measure(features: Features) -> list[Tensor]:
        winners = head.scores(head(features)).argmax(1)
        return [winners, *(part for part in head.evidence(features, winners)[:4] if part is not None)]

    winners, *parts = collect("citing", classifier, views, measure, indices)
    return winners, Evidence(*parts)


class Explainer:
    """Explains the answers of a classifier that takes images. `store` has the pictures that its head cites."""

    def __init__(self, classifier: Classifier, card: ModelCard, store: EvidenceStore, frozen: bool = False) -> None:
        self.classifier = classifier
        self.head = with_evidence(classifier.head)
        self.card = card
        self.store = store
        self.names = card.classes.names
        self.preprocessing = card.preprocessing
        self.origins = self.head.origins()
        self._size = cache(image_size)
        # A run keeps no feature maps, so a cited picture's are made from its copy, which has 8 bits.
        prepare = self.preprocessing.scaled(NO_SCALE)
        device = self.origins.images.device
        encode = cached_encode(classifier.backbone, self.preprocessing.size) if frozen else classifier.encode
        self._encoded = lru_cache(PICTURES_REMEMBERED)(lambda file: encode(prepare(file)[None].to(device)))

    @cached_property
    def has_grid(self) -> bool:
        """False for a backbone such as LeNet, which gives one vector for a whole image."""
        with evaluating(self.classifier):
            maps = self._encoded(self.store.picture(*self.origins.in_use()[0])).maps
        return maps.shape[2:] != (1, 1)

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
        classifier, views = encoded
        asked = self.numbers(why_not)
        explanations = []
        with evaluating(self.classifier):
            for indices in batches("explaining", views):
                batch = classifier.encode(views.clean(indices))
                for row, maps, pooled in zip(indices.tolist(), *batch, strict=True):
                    others = self.numbers([name for name in rivals[row] if name in self.names]) if rivals else []
                    explanations.append(self._one(images, row, Features(maps[None], pooled[None]), asked, others))
        return explanations

    def numbers(self, names: Sequence[str]) -> list[int]:
        for name in names:
            if name not in self.names:
                raise TcplError(f"The run has no class '{name}' to ask about.{suggestion(name, self.names)}")
        return [self.names.index(name) for name in names]

    def picture(self, label: int, unit: int, spread: Tensor | None = None, even: float = 0) -> Picture:
        """The training image behind an example, a prototype or a slot. `spread` (H, W) is a map on it."""
        key, boxes = self.origins.key(label, unit), self.origins.boxes
        file = self.store.picture(*key)
        size = self._size(file)
        box = None if boxes is None else boxes[label, unit]
        if spread is not None:
            box = hottest_boxes(spread[None, None] - even / spread.numel())[0, 0]
        return Picture(
            file=file,
            origin=self.store.original(*key),
            domain=DOMAINS[TARGET if key[1] in self.card.labelled_target else key[0]],
            labelled=key[0] == SOURCE,
            seen=self.preprocessing.seen(size),
            region=self.region(box, size),
            map=None if spread is None else spread.cpu().numpy(),
            even=even,
        )

    def region(self, box: Tensor | None, size: Size) -> Box | None:
        """From fractions of the model's input to those of the image. A box around everything marks nothing."""
        if box is None or not self.has_grid or tuple(edges := box.tolist()) == WHOLE_INPUT:
            return None
        return self.preprocessing.in_whole_image(edges, size)

    def _one(self, images: Domain, row: int, own: Features, asked: list[int], others: list[int]) -> Explanation:
        head, decision = self.head, self.classifier.decide(own, self.head(own))
        scores = decision.scores[0].cpu()
        size = image_size(images.paths[row], images.scale)
        winner, runner_up = scores.argsort(descending=True, stable=True)[:2].tolist()
        classes = torch.arange(len(scores), device=own.pooled.device)[:, None]
        found = {}
        for label in dict.fromkeys([winner, *asked, runner_up, *others]):
            terms = self._terms(
                head.evidence(own, classes[label]), label, size, own if label in (winner, *asked) else None
            )
            found[self.names[label]] = Rival(float(scores[label]), terms)
        best = found.pop(self.names[winner])
        second = found[self.names[runner_up]]
        shares = contrast_maps(head, own, classes[winner], classes[runner_up]) if self.has_grid else None
        contrast = Contrast(
            margin=best.score - second.score,
            best=next(iter(best.evidence), None),
            runner_up_best=next(iter(second.evidence), None),
            map=None if shares is None else shares[0].cpu().numpy(),
        )
        weakest = head.weakest_evidence(own, classes[winner], WEAKEST_SHOWN) if isinstance(head, MemoryHead) else None
        return Explanation(
            path=images.paths[row],
            label=self.card.classes.predicted_names[decision.labels[0]],
            nearest=self.names[winner],
            score=best.score,
            confidence=float(decision.confidence[0]),
            rest=best.score - sum(term.contribution for term in best.evidence),
            evidence=best.evidence,
            runner_up=self.names[runner_up],
            scores=scores.numpy(),
            rivals=found,
            weakest=[] if weakest is None else self._terms(weakest, winner, size),
            seen=self.preprocessing.seen(size),
            contrast=contrast,
            exact_maps=not isinstance(head, ExampleHead | MemoryHead) or pools_by_mean(own),
            scale=images.scale,
            has_grid=self.has_grid,
        )

    def _terms(self, evidence: Evidence, label: int, size: Size, own: Features | None = None) -> list[Term]:
        """From the evidence for one image. Given its `own` features, the cited pictures get maps too."""
        terms, columns = [], [part[0].tolist() for part in evidence[:3]]
        for position in (evidence.units[0] != UNSET).nonzero()[:, 0].tolist():
            unit, similarity, weight = (column[position] for column in columns)
            region = self.region(None if evidence.boxes is None else evidence.boxes[0, position], size)
            spread = None
            if own is not None and self.has_grid and isinstance(self.head, ExampleHead | MemoryHead):
                cited = self._encoded(self.store.picture(*self.origins.key(label, unit)))
                spread = self.head.cited_map(own.pooled, cited, similarity) * weight
            box = None if region is None else in_pixels(region, *size)
            heat = None if evidence.maps is None or not self.has_grid else evidence.maps[0, position].cpu().numpy()
            even = EVEN_SIMILARITY * weight if isinstance(self.head, MemoryHead) else 0
            picture = self.picture(label, unit, spread, even)
            terms.append(
                Term(unit, similarity, weight, similarity * weight, picture.origin, picture, box, region, heat)
            )
        return sorted(terms, key=lambda term: -term.contribution)
