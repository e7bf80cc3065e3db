"""Whether the evidence that is shown is what the answer rests on. Each function measures one batch."""

import io
from collections.abc import Callable

import torch
from PIL import Image
from torch import Generator, Tensor
from torchvision.transforms.v2 import functional as vision

from tcpl_plugin.data.operations import GREY, box_masks
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.heads.evidence import SOURCE, Evidence, with_evidence
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.utils.features import Features

SHOWN = 3
"""Pieces of evidence that a page shows for an answer."""
MOST_OF_THE_SCORE = 0.9
SAME_PLACE = 0.5
"""The intersection over union from which two boxes count as one place, as in object detection."""


def _noisy(pixels: Tensor, generator: Generator, deviation: float = 0.05) -> Tensor:
    return (pixels + 255 * deviation * torch.randn(pixels.shape, generator=generator)).clamp(0, 255).to(torch.uint8)


def _compressed(image: Tensor, quality: int = 30) -> Tensor:
    buffer = io.BytesIO()
    vision.to_pil_image(image).save(buffer, "jpeg", quality=quality)
    return vision.pil_to_tensor(Image.open(buffer))


PERTURBATIONS: dict[str, Callable[[Tensor, Generator], Tensor]] = {
    "noise": _noisy,
    "blur": lambda pixels, _: vision.gaussian_blur(pixels, [7, 7], [pixels.shape[-1] / 150] * 2),
    "colour_shift": lambda pixels, _: vision.adjust_hue(vision.adjust_brightness(pixels, 1.1), 0.05),
    "jpeg": lambda pixels, _: torch.stack([_compressed(image) for image in pixels]),
}


def contributions(evidence: Evidence) -> Tensor:
    return (evidence.similarity * evidence.weight).masked_fill(evidence.units == UNSET, 0)


def strongest(evidence: Evidence) -> Tensor:
    """(B, SHOWN or fewer): the positions of the largest contributions."""
    ranked = contributions(evidence).masked_fill(evidence.units == UNSET, -torch.inf)
    return ranked.argsort(dim=1, descending=True, stable=True)[:, :SHOWN]


def terms_for_most_of_the_score(evidence: Evidence) -> Tensor:
    running = contributions(evidence).sort(1, descending=True).values.cumsum(1)
    return (running >= MOST_OF_THE_SCORE * running[:, -1:]).long().argmax(1) + 1


def shown_share(evidence: Evidence, score: Tensor) -> Tensor:
    """(B,). What is not shown counts by its size, whatever its sign, so that nothing hides by cancelling out."""
    terms = contributions(evidence)
    rest = score - terms.sum(1)
    return terms.gather(1, strongest(evidence)).abs().sum(1) / (terms.abs().sum(1) + rest.abs()).clamp(min=1e-9)


def box_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).prod(-1)


def box_overlap(first: Tensor, second: Tensor) -> Tensor:
    """Intersection over union, pair by pair."""
    common = box_area(torch.cat([first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:])], -1))
    return common / (box_area(first) + box_area(second) - common)


class Probe:
    """A batch of cropped uint8 images on the host, with the model's answers, to be changed and asked about again."""

    def __init__(
        self, classifier: Classifier, normalise: Callable[[Tensor], Tensor], pixels: Tensor, generator: Generator
    ) -> None:
        self.classifier, self.normalise, self.pixels, self.generator = classifier, normalise, pixels, generator
        self.device, self.head = next(classifier.parameters()).device, with_evidence(classifier.head)
        self.encoded, scores = self._look(pixels)
        self.score, self.classes = scores.max(1)
        self.evidence = self.head.evidence(self.encoded, self.classes)
        shown = strongest(self.evidence)
        self.exists = self.evidence.units.gather(1, shown) != UNSET
        # A class may have fewer units than a page has room for. Its first then stands in, and counts once.
        self.shown = torch.where(self.exists, shown, shown[:, :1])
        self.units = self.evidence.units.gather(1, self.shown)

    def _look(self, pixels: Tensor) -> tuple[Features, Tensor]:
        encoded = self.classifier.encode(self.normalise(pixels.to(self.device)))
        return encoded, self.head.scores(self.head(encoded))

    def shown_boxes(self, evidence: Evidence) -> Tensor:
        """(B, SHOWN, 4): where, in `evidence`, the units shown for the unchanged image match."""
        assert evidence.boxes is not None
        return evidence.boxes.take_along_dim(self.shown[..., None], 1).cpu()

    def labelled(self) -> Tensor:
        """For each piece that is shown, whether a person gave its image its class."""
        return (self.head.origins().domains[self.classes[:, None], self.units] == SOURCE)[self.exists]

    def overlaps(self) -> Tensor:
        """For each two boxes that are shown for one image, their intersection over union."""
        boxes, exists = self.shown_boxes(self.evidence), self.exists.cpu()
        first, second = torch.triu_indices(boxes.shape[1], boxes.shape[1], 1)
        return box_overlap(boxes[:, first], boxes[:, second])[exists[:, second]]

    def deletion(self) -> tuple[Tensor, Tensor]:
        """The fall in the answer's score (B, SHOWN) as the shown evidence is deleted, and as much at random."""
        falls = self._delete_slots() if self.evidence.boxes is None else self._delete_regions()
        shown, random = (self.score[:, None] - torch.stack(scores, 1) for scores in zip(*falls, strict=True))
        return shown, random

    def _delete_regions(self) -> list[tuple[Tensor, Tensor]]:
        side = self.pixels.shape[-1]
        # The random regions are the shown ones, moved with wrap-around: the same area and the same shape.
        shown = box_masks(self.shown_boxes(self.evidence), side).cumsum(1) > 0
        shifts = torch.randint(side, (len(shown), 2), generator=self.generator).tolist()
        random = torch.stack([masks.roll(shift, (1, 2)) for masks, shift in zip(shown, shifts, strict=True)])

        def score(masks: Tensor) -> Tensor:
            return self._look(self.pixels.masked_fill(masks[:, None], GREY))[1].gather(1, self.classes[:, None])[:, 0]

        return [(score(shown[:, count]), score(random[:, count])) for count in range(shown.shape[1])]

    def _delete_slots(self) -> list[tuple[Tensor, Tensor]]:
        head = self.head
        in_use = head.origins().images[self.classes] != UNSET
        shown = self.units
        lottery = torch.rand(in_use.shape, generator=self.generator).to(self.device) + in_use
        random = lottery.topk(shown.shape[1]).indices

        def score(units: Tensor) -> Tensor:
            marked = (units[..., None] == torch.arange(in_use.shape[1], device=self.device)).any(1)
            return head.scores_without(self.encoded, self.classes, marked)

        return [(score(shown[:, :count]), score(random[:, :count])) for count in range(1, shown.shape[1] + 1)]

    def stability(self, perturbation: str) -> dict[str, Tensor]:
        encoded, scores = self._look(PERTURBATIONS[perturbation](self.pixels, self.generator))
        changed = self.head.evidence(encoded, self.classes)
        still_shown = (self.units[:, :, None] == changed.units.gather(1, strongest(changed))[:, None]).any(2).cpu()
        by_piece = {"same_evidence": still_shown}
        if changed.boxes is not None:
            overlap = box_overlap(self.shown_boxes(self.evidence), self.shown_boxes(changed))
            # A class of three prototypes always shows the same three. What can change is where they point.
            by_piece |= {"same_place": still_shown & (overlap > SAME_PLACE - 1e-4), "box_overlap": overlap}
        figures = {name: values[self.exists.cpu()] for name, values in by_piece.items()}
        return {"same_answer": scores.argmax(1) == self.classes, **figures}

    def box_movement(self) -> dict[str, Tensor]:
        """What becomes of the main box when heavy noise covers all that lies outside it."""
        box = self.shown_boxes(self.evidence)[:, 0]
        inside = box_masks(box, self.pixels.shape[-1])[:, None]
        encoded, _ = self._look(torch.where(inside, self.pixels, _noisy(self.pixels, self.generator, 0.2)))
        moved = self.shown_boxes(self.head.evidence(encoded, self.classes))[:, 0]
        shift = (moved - box).view(-1, 2, 2).mean(1).norm(dim=1)
        return {"centre_shift": shift, "box_overlap": box_overlap(box, moved)}


def redundant_units(similarities: Tensor, in_use: Tensor, threshold: float = 0.95) -> Tensor:
    """(C, U): units whose similarities over the images (N, C, U) correlate above `threshold` with an earlier unit's."""
    profiles = torch.nn.functional.normalize(similarities - similarities.mean(0), dim=0) * in_use
    return torch.stack([((own.T @ own).tril(-1) > threshold).any(1) for own in profiles.unbind(1)])
