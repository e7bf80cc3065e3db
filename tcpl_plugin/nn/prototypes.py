"""TCPL's prototype head, its losses and its projection: equations 1 to 4 of Gao, Ma and Xu, arXiv 2310.08071."""

import math
from collections import defaultdict
from typing import Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.nn.head import SOURCE, TARGET, Evidence, EvidenceHead, Examples, HeadOutput, Origins, Step, in_fp32
from tcpl_plugin.nn.patches import (
    Pooling,
    best_patches,
    coarsened,
    distinct_winners,
    grid_shape,
    percentile_boxes,
    pool_windows,
    spread_over_cells,
    window_boxes,
    window_overlaps,
    window_places,
)
from tcpl_plugin.utils.errors import diverged
from tcpl_plugin.utils.features import Encoded, Features
from tcpl_plugin.utils.options import Options, Repeats
from tcpl_plugin.utils.sampling import UNSET

OTHER_CLASS_WEIGHT = -0.5
CANDIDATES_PER_CLASS = 256
"""Images of a class among which `distinct` projection looks. It bounds the cost on a large source."""
PUBLISHED_EPOCHS = 250
TCPL_PAPER = {
    "per_class": 10,
    "channels": 128,
    "pool_sizes": (1, 2, 3),
    "pooling": "max",
    "grid": 64,
    "similarity": "dot",
    "scale": 0.1,
    "max_overlap": 1,
    "learn_weights": True,
    "discrimination_weight": 0.88,
    "diversity_weight": 0,
    "projection": "nearest",
    "guessed_evidence": True,
    "projection_start": 0.48,
    "projections": "epoch",
    "box": "percentile",
}
"""The published settings, as in the recipe `tcpl-paper`."""

OPPOSITION = 0.4
"""Orthogonal filters still fire together on an object, so they are pushed further, to a slightly negative cosine."""


class PrototypeOptions(Options):
    per_class: int = Field(default=3, ge=1)
    """Prototypes of each class (M)."""
    channels: int = Field(default=256, ge=1)
    """Length of a prototype, and the width of the features."""
    pool_sizes: tuple[PositiveInt, ...] = Field(default=(2, 3), min_length=1)
    """Sides of the patches, in cells of the grid."""
    max_overlap: float = Field(default=0.25, ge=0, le=1)
    """How far the patches that a class's prototypes match may overlap, as intersection over union."""
    grid: int = Field(default=8, ge=2)
    """A feature map with more cells a side, such as a ViT's, is first averaged down to at most this."""
    pooling: Pooling = "average"
    """How a patch is made from its cells."""
    batch_norm: bool = True
    """Batch norm after the 1×1 convolution."""
    similarity: Literal["cosine", "dot"] = "cosine"
    """Between a patch and a prototype of length 1."""
    scale: float = Field(default=3.5, gt=0)
    """Multiplies each prototype's similarity."""
    learn_weights: bool = False
    """Learn the last layer from +1 and -0.5. Off, a class's score is the sum over its own prototypes alone."""
    discrimination_weight: float = Field(default=0, ge=0)
    """Weight of the cross-domain prototype discrimination loss (λ1)."""
    disentangling_weight: float = Field(default=1e-4, ge=0)
    """Weight of the decision disentangling loss (λ2). It acts only with learn_weights."""
    diversity_weight: float = Field(default=5, ge=0)
    """Weight of the loss that makes a class's prototypes read different channels. It needs a grid."""
    target_weight: float = Field(default=1, ge=0)
    """How much the target counts against the source, in the discrimination loss and in projection (η)."""
    guessed_evidence: bool = False
    """Let prototypes be patches of pseudo-labelled target images too, whose classes are the model's own guesses."""
    projection: Literal["distinct", "nearest"] = "distinct"
    """nearest, as published, takes the nearest patch. distinct takes different images, none with a suspect label."""
    projection_start: float = Field(default=0.8, ge=0, le=1)
    """Share of the run before the first projection."""
    projections: Repeats = 1
    """How many projections come before the one that ends the run, or 'epoch' for one in each of up to 250."""
    box: Literal["window", "percentile"] = "window"
    """The box around a match: the best patch, or as published the top 5% of the upsampled similarity map."""


class PrototypeHead(EvidenceHead):
    """TCPL's head: a class's score is a weighted sum of its prototypes' best similarities to the image's patches.

    z_c = Σ_j W_cj · max_b sim(b, p_j), over the patches b of the embedded maps (B, D, H, W). The logits are these
    scores, so any loss on them trains the prototypes p. The features are the mean embedded cell; with the
    discrimination loss on, each class's best cosine follows it, since that loss is computed from the features.
    `HeadOutput.detail` is each prototype's best similarity (B, C, M). The default options are ours, and the recipe
    `tcpl-paper` holds the published ones.
    Reference: Gao, Ma and Xu, "Learning Transferable Conceptual Prototypes", arXiv 2310.08071.

    Args:
        in_features: D, the backbone's width.
        num_classes: C.
        options: A `PrototypeHead.options_type`.

    Example:
        head = PrototypeHead(512, 31)
        output = head(maps)  # (B, 512, H, W)
        loss = F.cross_entropy(output.logits, labels) + sum(head.losses(Step(output, labels)).values())
        scores = head.scores(output)  # (B, 31)
    """

    options_type = PrototypeOptions
    needs_patches = True
    in_use: Tensor
    origin_images: Tensor
    origin_domains: Tensor
    origin_places: Tensor
    origin_boxes: Tensor

    def __init__(self, in_features: int, num_classes: int, options: PrototypeOptions | None = None) -> None:
        super().__init__(in_features, num_classes, options)
        options = self.options
        shape = (num_classes, options.per_class)
        self.convolution = nn.Linear(in_features, options.channels, bias=not options.batch_norm)
        self.norm = nn.BatchNorm1d(options.channels) if options.batch_norm else nn.Identity()
        self.prototypes = nn.Parameter(F.normalize(torch.randn(*shape, options.channels), dim=2))
        self.weights = None
        if options.learn_weights:
            own_class = torch.eye(num_classes, dtype=torch.bool)[:, :, None].expand(-1, *shape)
            self.weights = nn.Parameter(torch.where(own_class, 1, OTHER_CLASS_WEIGHT).contiguous())
        self.features_dim = options.channels + (num_classes if options.discrimination_weight else 0)
        self.sees_parts = True
        self.register_buffer("in_use", torch.ones(shape, dtype=torch.bool))
        self.register_buffer("origin_images", torch.full(shape, UNSET))
        self.register_buffer("origin_domains", torch.full(shape, UNSET))
        self.register_buffer("origin_places", torch.zeros(*shape, 3, dtype=torch.long))
        self.register_buffer("origin_boxes", torch.zeros(*shape, 4))

    @in_fp32
    def embedding(self, encoded: Encoded) -> Tensor:
        return self._embed(encoded).mean((2, 3))

    @in_fp32
    def forward(self, encoded: Encoded) -> HeadOutput:
        embedded = self._embed(encoded)
        patches = self._pool(embedded)
        self.sees_parts = patches.shape[1] > 1
        products = self._compare(self._comparable(patches))
        similarities = _at(products, self._winners(products, encoded))
        features = embedded.mean((2, 3)).relu()
        if self.options.discrimination_weight:
            cosines = similarities if self.options.similarity == "cosine" else self._cosines(patches, products, encoded)
            features = torch.cat([features, cosines.masked_fill(~self.in_use, -1).amax(2)], 1)
        return HeadOutput(self.weigh(similarities), features, similarities)

    def nearest_class(self, output: HeadOutput) -> Tensor:
        assert output.detail is not None
        return output.detail.masked_fill(~self.in_use, -torch.inf).amax(2).argmax(1)

    def losses(self, step: Step) -> dict[str, Tensor]:
        """The terms that equation 1 adds to the cross-entropy, λ1 · L_cdpd + λ2 · L_dd, and ours for diversity."""
        options, losses = self.options, {}
        if options.discrimination_weight:
            source = step.source.features[:, options.channels :]
            target = None if step.pseudo_labelled is None else step.pseudo_labelled.features[:, options.channels :]
            loss = discrimination_loss(source, step.labels, target, step.pseudo_labels, options.target_weight)
            losses["discrimination"] = options.discrimination_weight * loss
        if self.weights is not None:
            losses["disentangling"] = options.disentangling_weight * disentangling_loss(self.weights)
        # Prototypes that must all match one patch would only weaken each other if they were pushed apart.
        if options.diversity_weight and options.per_class > 1 and self.sees_parts:
            losses["diversity"] = options.diversity_weight * self._diversity(self.prototypes)
        return losses

    @property
    def candidates_per_class(self) -> int | None:
        return CANDIDATES_PER_CLASS if self.options.projection == "distinct" else None

    def projection_points(self, epochs: float) -> list[float]:
        start = self.options.projection_start
        count = self.options.projections
        if count == "epoch":
            epochs = min(epochs, PUBLISHED_EPOCHS)  # or a small source would be passed over thousands of times
            return [epoch / epochs for epoch in range(max(1, round(start * epochs)), round(epochs))]
        return [start + (1 - start) * number / count for number in range(count)]

    @torch.no_grad()
    def project(self, examples: Examples) -> None:
        """Equation 4. One pass finds each prototype's image, and a second, over those images alone, its patch."""
        distinct = self.options.projection == "distinct"
        allowed = (examples.domains == SOURCE) | self.options.guessed_evidence
        offered = (allowed & ~examples.doubted if distinct else allowed).nonzero()[:, 0]
        best_match = torch.zeros(len(examples.labels), self.options.per_class)
        for rows, encoded in examples.encode(offered):
            best_match[rows] = self._own_class_cosines(encoded, examples.labels[rows])[1].amax(1).cpu()
        best_match[examples.domains == TARGET] *= self.options.target_weight
        found = (assign_images if distinct else nearest_images)(best_match[offered], examples.labels[offered])
        assigned = {int(offered[row]): prototypes for row, prototypes in found.items()}
        # A class with fewer patches than prototypes leaves some prototypes out of use.
        self.origin_images.fill_(UNSET)
        for rows, encoded in examples.encode(torch.tensor(sorted(assigned))):
            places = self._windows(encoded)[0]
            all_patches, all_cosines = self._own_class_cosines(encoded, examples.labels[rows])
            for row, patches, cosines in zip(rows.tolist(), all_patches, all_cosines, strict=True):
                chosen, prototypes = (assign_patches if distinct else nearest_patches)(cosines, assigned[row])
                at = int(examples.labels[row]), prototypes
                lengths = self.prototypes[at].norm(dim=1, keepdim=True)  # kept, as they set how fast a prototype turns
                self.prototypes[at] = F.normalize(patches[chosen], dim=1) * lengths
                self.origin_images[at] = int(examples.images[row])
                self.origin_domains[at] = int(examples.domains[row])
                self.origin_places[at] = places[chosen]
                by_patch = F.normalize(self.prototypes[at], dim=1) @ self._comparable(patches).T
                self.origin_boxes[at] = self._locate(by_patch, torch.tensor(chosen).to(places), encoded)[0]
        self.in_use.copy_(self.origin_images != UNSET)

    def evidence(self, encoded: Encoded, classes: Tensor) -> Evidence:
        patches = self._comparable(self._pool(self._embed(encoded)))
        by_patch = F.normalize(self.prototypes, dim=2)[classes] @ patches.transpose(1, 2)
        winners = self._winners(by_patch.transpose(1, 2)[:, :, None], encoded, self.in_use[classes][:, None])[:, 0]
        similarity = by_patch.gather(2, winners[..., None])[..., 0]
        units = torch.where(self.in_use[classes], torch.arange(self.options.per_class, device=classes.device), UNSET)
        weights = self._shares() if self.weights is None else self._shares() * self.weights.diagonal().T
        return Evidence(units, similarity, weights[classes], *self._locate(by_patch, winners, encoded))

    def patch_similarities(self, encoded: Encoded) -> tuple[Tensor, Tensor]:
        """Each patch against each prototype (B, N, C, M), and the patches' boxes (N, 4)."""
        patches = self._comparable(self._pool(self._embed(encoded)))
        return self._compare(patches), self._windows(encoded)[1]

    @in_fp32
    def weigh(self, similarities: Tensor) -> Tensor:
        """The last layer, from similarities (B, C, M) to scores (B, C)."""
        terms = similarities * self._shares()
        return terms.sum(2) if self.weights is None else F.linear(terms.flatten(1), self.weights.flatten(1))

    def origins(self) -> Origins:
        return Origins(self.origin_images, self.origin_domains, self.origin_boxes)

    def remove(self, units: Tensor) -> None:
        self.in_use &= ~units
        self.origin_images.masked_fill_(units, UNSET)

    @in_fp32
    def _diversity(self, prototypes: Tensor) -> Tensor:
        """Taken on the backbone's channels: the convolution can map orthogonal prototypes to the same filter."""
        if isinstance(self.norm, nn.BatchNorm1d):
            variance = self.norm.get_buffer("running_var")
            prototypes = prototypes * self.norm.weight * (variance + self.norm.eps).rsqrt()
        return diversity_loss(prototypes @ self.convolution.weight)

    def _winners(self, similarities: Tensor, encoded: Encoded, in_use: Tensor | None = None) -> Tensor:
        if self.options.max_overlap == 1:
            return best_patches(similarities)
        clashes = (window_overlaps(self._windows(encoded)[1]) > self.options.max_overlap + 1e-4).float()
        return distinct_winners(similarities, clashes, self.in_use if in_use is None else in_use)

    def _cosines(self, patches: Tensor, products: Tensor, encoded: Encoded) -> Tensor:
        """Each prototype's best cosine (B, C, M), from its dot products (B, N, C, M) with the patches (B, N, D)."""
        lengths = patches.norm(dim=2).clamp(min=1e-12)
        winners = self._winners((products / lengths[..., None, None]).detach(), encoded)
        return _at(products, winners) / lengths.gather(1, winners.flatten(1)).view_as(winners)

    def _locate(self, by_patch: Tensor, winners: Tensor, encoded: Encoded) -> tuple[Tensor, Tensor]:
        """The boxes (..., 4) and the similarity maps (..., H, W) of matches, from `by_patch` (..., N)."""
        places, boxes = self._windows(encoded)
        maps = spread_over_cells(by_patch, places[:, 0][winners], places, *self._grid(encoded))
        return boxes[winners] if self.options.box == "window" else percentile_boxes(maps), maps

    def _shares(self) -> Tensor:
        """(C, M). A class's prototypes in use make up for those that are not, so that classes stay comparable."""
        count = self.in_use.sum(1, keepdim=True).clamp(min=1)
        return self.in_use * (self.options.scale * self.options.per_class / count)

    @in_fp32
    def _embed(self, encoded: Encoded) -> Tensor:
        cells = self.convolution(coarsened(Features.of(encoded).maps, self.options.grid).permute(0, 2, 3, 1))
        return self.norm(cells.flatten(0, 2)).view_as(cells).permute(0, 3, 1, 2)

    def _grid(self, encoded: Encoded) -> tuple[int, int]:
        return grid_shape(Features.of(encoded).maps, self.options.grid)

    def _windows(self, encoded: Encoded) -> tuple[Tensor, Tensor]:
        """Each patch's place and box."""
        height, width = self._grid(encoded)
        places = window_places(self.options.pool_sizes, height, width, self.prototypes.device)
        return places, window_boxes(places, height, width)

    def _pool(self, embedded: Tensor) -> Tensor:
        return pool_windows(embedded, self.options.pool_sizes, self.options.pooling)

    def _comparable(self, patches: Tensor) -> Tensor:
        return F.normalize(patches, dim=-1) if self.options.similarity == "cosine" else patches

    def _compare(self, patches: Tensor) -> Tensor:
        """Patches (B, N, D) against every prototype, taken at length 1: (B, N, C, M)."""
        return F.linear(patches, F.normalize(self.prototypes, dim=2).flatten(0, 1)).unflatten(2, self.in_use.shape)

    def _own_class_cosines(self, encoded: Encoded, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The patches (B, N, D), and their cosines (B, N, M) to the prototypes of each image's class."""
        patches = self._pool(self._embed(encoded))
        prototypes = F.normalize(self.prototypes[labels.to(patches.device)], dim=2)
        return patches, F.normalize(patches, dim=2) @ prototypes.transpose(1, 2)


def _at(values: Tensor, winners: Tensor) -> Tensor:
    """`values` (B, N, C, M) at the patches `winners` (B, C, M). Unlike gather, backward keeps no copy."""
    image, label, prototype = (torch.arange(side, device=winners.device) for side in winners.shape)
    return values[image[:, None, None], winners, label[:, None], prototype]


def _runner_up_lead(best: Tensor, labels: Tensor) -> Tensor:
    """r̃ - r: over the labelled images, the mean best cosine to another class's prototypes less that to their own."""
    own_class = labels[:, None] == torch.arange(best.shape[1], device=best.device)
    lead = best.masked_fill(own_class, -2).amax(1) - (best * own_class).sum(1)
    known = labels != UNSET
    return (lead * known).sum() / known.sum().clamp(min=1)


def discrimination_loss(
    source: Tensor, labels: Tensor, target: Tensor | None, pseudo_labels: Tensor | None, target_weight: float
) -> Tensor:
    """L_cdpd = exp(r̃ˢ + η·r̃ᵗ - rˢ - η·rᵗ) (equation 2), from each image's best cosine in each class (B, C)."""
    lead = _runner_up_lead(source, labels)
    if target is not None and pseudo_labels is not None:
        lead = lead + target_weight * _runner_up_lead(target, pseudo_labels)
    return lead.exp()


def disentangling_loss(weights: Tensor) -> Tensor:
    """L_dd (equation 3): the smooth-L1 norm of the entries of `weights` (C, C, M) that cross classes."""
    crossing = weights * (1 - torch.eye(len(weights), device=weights.device))[:, :, None]
    return F.smooth_l1_loss(crossing, torch.zeros_like(crossing), reduction="sum")


def diversity_loss(filters: Tensor) -> Tensor:
    """The mean of max(0, cosine + 0.4 / (M - 1))² over the pairs of each class's `filters` (C, M, D), for M > 1."""
    count = filters.shape[1]
    filters = F.normalize(filters, dim=2)
    cosines = filters @ filters.transpose(1, 2)
    excess = (cosines + OPPOSITION / (count - 1)).relu().triu(1)
    return excess.square().sum((1, 2)).mean() / (count * (count - 1) / 2)


def _best_pairs(worth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from scipy.optimize import linear_sum_assignment  # slow to import

    if not np.isfinite(worth).all():
        raise diverged("The features stopped being finite")
    return linear_sum_assignment(worth, maximize=True)


def nearest_images(best_match: Tensor, labels: Tensor) -> dict[int, list[int]]:
    """For each chosen row of `best_match` (images, M), the prototypes to which it is the nearest of their class."""
    assigned = defaultdict(list)
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        for prototype, row in enumerate(members[best_match[members].argmax(0)].tolist()):
            assigned[row].append(prototype)
    return dict(assigned)


def nearest_patches(cosines: Tensor, prototypes: list[int]) -> tuple[list[int], list[int]]:
    """Each prototype's nearest patch of one image, given `cosines` (patches, M), and the prototypes."""
    return cosines[:, prototypes].argmax(0).tolist(), prototypes


def assign_images(best_match: Tensor, labels: Tensor) -> dict[int, list[int]]:
    """For each chosen row of `best_match` (images, M), the prototypes of its class that take a patch from it.

    The total similarity is the highest that gives each prototype another image. A class with fewer images than
    prototypes shares them out evenly.
    """
    per_class, assigned = best_match.shape[1], defaultdict(list)
    turn_cost = 2 * float(best_match.abs().max()) + 1
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0].numpy()
        seats = np.tile(members, math.ceil(per_class / len(members)))
        # A later turn of an image is worth less than any earlier turn of another.
        worth = best_match.numpy()[seats] - turn_cost * (np.arange(len(seats)) // len(members))[:, None]
        for seat, prototype in zip(*_best_pairs(worth), strict=True):
            assigned[int(seats[seat])].append(int(prototype))
    return dict(assigned)


def assign_patches(cosines: Tensor, prototypes: list[int]) -> tuple[list[int], list[int]]:
    """Distinct patches of one image, given `cosines` (patches, M), and the prototypes that got one."""
    patches, places = _best_pairs(cosines[:, prototypes].cpu().numpy())
    return patches.tolist(), [prototypes[place] for place in places]
