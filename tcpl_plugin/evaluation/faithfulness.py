"""Whether the evidence that is shown is what an answer rests on. Each measure is taken on one batch of images."""

import io
from collections.abc import Callable

import torch
from PIL import Image
from torch import Generator, Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as vision

from tcpl_plugin.nn.heads.evidence import SOURCE, Evidence, EvidenceHead, with_evidence
from tcpl_plugin.nn.operations import GREY
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.sampling import UNSET

SHOWN = 3
"""Pictures that a page shows for an answer."""
HOTTEST_SHARE = 0.2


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
        self.device, self.head = next(classifier.parameters()).device, with_evidence(classifier.head)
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
        changed, exists = self.head.evidence(encoded, self.classes), self.units != UNSET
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
