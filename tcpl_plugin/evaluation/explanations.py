"""Why one class and not another, and whether the evidence that is shown is what an answer rests on."""

import io
from collections.abc import Callable

import torch
from PIL import Image
from torch import Generator, Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as vision

from tcpl_plugin.nn.augment import GREY
from tcpl_plugin.nn.examples import ExampleHead
from tcpl_plugin.nn.head import SOURCE, Evidence, EvidenceHead, Head, with_evidence
from tcpl_plugin.nn.memory import MemoryHead
from tcpl_plugin.nn.patches import grid_shape
from tcpl_plugin.nn.prototypes import PrototypeHead
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.sampling import UNSET

SHOWN = 3
"""Pictures that a page shows for an answer."""
HOTTEST_SHARE = 0.2


def contrast_maps(head: Head, encoded: Features, classes: Tensor, rivals: Tensor) -> Tensor | None:
    """(B, H, W). Each adds up to the score of `classes` (B,) less that of `rivals` (B,). None for other heads."""
    if isinstance(head, PrototypeHead):
        maps = _prototype_score_maps(head, encoded)
        images = torch.arange(len(classes), device=classes.device)
        return maps[images, classes] - maps[images, rivals]
    if isinstance(head, ExampleHead | MemoryHead):
        return _score_map(head, encoded, classes) - _score_map(head, encoded, rivals)
    return None


def shares_of_maximum(values: Tensor) -> Tensor:
    """The Shapley values of the maximum over the last dimension: those that reach a level share the step up to it."""
    ranked, order = values.sort(descending=True)
    steps = ranked - F.pad(ranked[..., 1:], (0, 1))
    sharers = torch.arange(1, values.shape[-1] + 1, device=values.device)
    shares = (steps / sharers).flip(-1).cumsum(-1).flip(-1)
    return torch.empty_like(shares).scatter(-1, order, shares)


def _score_map(head: ExampleHead | MemoryHead, encoded: Features, classes: Tensor) -> Tensor:
    evidence = head.evidence(encoded, classes)
    assert evidence.maps is not None
    exists = (evidence.units != UNSET)[..., None, None]
    total = (evidence.maps * exists).sum(1)
    # A class with no evidence has a fixed score, which is no cell's more than another's.
    scores = head.scores(head(encoded)).gather(1, classes[:, None])
    return torch.where(exists.any(1), total, scores[..., None] / total[0].numel())


def _prototype_score_maps(head: PrototypeHead, encoded: Features) -> Tensor:
    """(B, C, H, W). A match is shared with the patches that would stand in for it, and a patch's part by its cells."""
    by_patch, boxes = head.patch_similarities(encoded)
    matched = head(encoded).detail
    assert matched is not None
    # A better patch than the match is one that another prototype of the class has taken.
    capped = by_patch.movedim(1, -1).minimum(matched[..., None])
    height, width = grid_shape(encoded.maps, head.options.grid)
    by_cell = (shares_of_maximum(capped) @ _cell_weights(boxes, height, width)).movedim(-1, 1)
    scores = head.weigh(by_cell.flatten(0, 1))
    return scores.unflatten(0, (-1, height, width)).movedim(-1, 1)


def _cell_weights(boxes: Tensor, height: int, width: int) -> Tensor:
    """(N, H × W): even over the cells of each of `boxes` (N, 4), and 0 elsewhere."""
    left, top, right, bottom = boxes[:, :, None, None].unbind(1)
    rows = (torch.arange(height, device=boxes.device)[:, None] + 0.5) / height
    columns = (torch.arange(width, device=boxes.device) + 0.5) / width
    inside = ((top < rows) & (rows < bottom) & (left < columns) & (columns < right)).flatten(1)
    return inside / inside.sum(1, keepdim=True)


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


def share_nearer(images: Tensor, cited: Tensor, peers: Tensor) -> Tensor:
    """(N,). For each of N pairs of an image and a picture that it cites, the share of `peers` that are nearer to it."""
    images, cited, peers = (F.normalize(features.double()) for features in (images, cited, peers))
    return (images @ peers.T > (images * cited).sum(1, keepdim=True) + 1e-9).float().mean(1)


def hottest_masks(maps: Tensor, side: int) -> Tensor:
    """(B, 1, side, side), on the host. Marks the fifth of the pixels where each of `maps` (B, H, W) is highest."""
    heat = F.interpolate(maps[:, None].cpu(), (side, side), mode="bilinear").flatten(1)
    hottest = heat.topk(round(HOTTEST_SHARE * side**2)).indices
    return torch.zeros_like(heat, dtype=torch.bool).scatter(1, hottest, True).view(-1, 1, side, side)


def moved_at_random(masks: Tensor, generator: Generator) -> Tensor:
    """The same shapes elsewhere. What leaves by one edge comes back by the other."""
    shifts = torch.randint(masks.shape[-1], (len(masks), 2), generator=generator).tolist()
    return torch.stack([mask.roll(shift, (1, 2)) for mask, shift in zip(masks, shifts, strict=True)])


class Probe:
    """A batch of cropped uint8 images on the host, with the model's answers, to be changed and asked about again."""

    def __init__(
        self, classifier: Classifier, normalise: Callable[[Tensor], Tensor], pixels: Tensor, generator: Generator
    ) -> None:
        self.classifier, self.normalise, self.pixels, self.generator = classifier, normalise, pixels, generator
        self.device = next(classifier.parameters()).device
        self.head = with_evidence(classifier.head)
        self.encoded, scores = self._look(pixels)
        self.score, self.classes = scores.max(1)
        self.evidence = self.head.evidence(self.encoded, self.classes)
        self.units = _shown(self.evidence)
        """(B, SHOWN or fewer), or UNSET."""

    def measures(self, swapped: EvidenceHead | None) -> dict[str, Tensor]:
        """All that apply, by dotted names."""
        groups = {"swap": {} if swapped is None else self.swap(swapped), "deletion": self.deletion()}
        groups |= {f"stability.{change}": self.stability(change) for change in PERTURBATIONS}
        found = {f"{group}.{name}": values for group, named in groups.items() for name, values in named.items()}
        return found | {"shown_share": self.shown_share(), "labelled_share": self.labelled()}

    def shown_share(self) -> Tensor:
        """(B,). What is not shown counts by its size, whatever its sign, so that nothing hides by cancelling out."""
        terms = self.evidence.contributions
        shown = (self.evidence.units[..., None] == self.units[:, None]).any(2)
        return (terms * shown).abs().sum(1) / (terms.abs().sum(1) + (self.score - terms.sum(1)).abs()).clamp(min=1e-9)

    def labelled(self) -> Tensor:
        """For each picture that is shown, whether a person gave it its class."""
        return (self.head.origins().domains[self.classes[:, None], self.units] == SOURCE)[self.units != UNSET]

    def swap(self, swapped: EvidenceHead) -> dict[str, Tensor]:
        """What a head with other pictures makes of the same images."""
        scores = swapped.scores(swapped(self.encoded))
        fall = self.score - self._of_the_answers(scores)
        return {"same_answer": scores.argmax(1) == self.classes, "score_lost": fall / self.score.abs().mean()}

    def stability(self, perturbation: str) -> dict[str, Tensor]:
        encoded, scores = self._look(PERTURBATIONS[perturbation](self.pixels, self.generator))
        changed = self.head.evidence(encoded, self.classes)
        exists = self.units != UNSET
        stay = ((self.units[..., None] == _shown(changed)[:, None]).any(2) & exists).sum(1)
        found = {"same_answer": scores.argmax(1) == self.classes, "same_pictures": 2 * stay > exists.sum(1)}
        if self._has_maps:
            before, after = (_heat(evidence).flatten(1) for evidence in (self.evidence, changed))
            found["map_correlation"] = F.cosine_similarity(before - before.mean(1, True), after - after.mean(1, True))
        return found

    def deletion(self) -> dict[str, Tensor]:
        """The fall in the score as the hottest fifth of the image turns grey, and as that shape does elsewhere."""
        if not self._has_maps:
            return {}
        hottest = hottest_masks(_heat(self.evidence), self.pixels.shape[-1])
        elsewhere = moved_at_random(hottest, self.generator)
        there, away = (
            self.score - self._of_the_answers(self._look(self.pixels.masked_fill(mask, GREY))[1])
            for mask in (hottest, elsewhere)
        )
        return {"hottest": there, "elsewhere": away, "hottest_costs_more": there > away}

    @property
    def _has_maps(self) -> bool:
        return self.evidence.maps is not None and self.evidence.maps[0, 0].numel() > 1

    def _look(self, pixels: Tensor) -> tuple[Features, Tensor]:
        encoded = self.classifier.encode(self.normalise(pixels.to(self.device)))
        return encoded, self.head.scores(self.head(encoded))

    def _of_the_answers(self, scores: Tensor) -> Tensor:
        return scores.gather(1, self.classes[:, None])[:, 0]


def _shown(evidence: Evidence) -> Tensor:
    ranked = evidence.contributions.masked_fill(evidence.units == UNSET, -torch.inf)
    return evidence.units.gather(1, ranked.argsort(dim=1, descending=True, stable=True)[:, :SHOWN])


def _heat(evidence: Evidence) -> Tensor:
    """(B, H, W). The sum of the terms' maps."""
    assert evidence.maps is not None
    return (evidence.maps * (evidence.units != UNSET)[..., None, None]).sum(1)
