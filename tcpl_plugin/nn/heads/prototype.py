"""TCPL's hierarchically prototypical module (Gao, Ma and Xu, arXiv 2310.08071)."""

from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.nn.heads.base import HeadOutput, Step, in_fp32
from tcpl_plugin.nn.heads.evidence import SOURCE, TARGET, Evidence, EvidenceHead, Examples, Origins
from tcpl_plugin.nn.heads.projection import assign_images, assign_patches, nearest_images, nearest_patches
from tcpl_plugin.nn.heads.prototype_losses import discrimination_loss, disentangling_loss, diversity_loss
from tcpl_plugin.nn.heads.windows import (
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
    """Weight of the loss that makes a class's prototypes read different channels of the backbone."""
    target_weight: float = Field(default=1, ge=0)
    """How much the target counts against the source, in that first loss and in projection (η)."""
    guessed_evidence: bool = False
    """Let prototypes be patches of pseudo-labelled target images too, whose classes are the model's own guesses."""
    projection: Literal["distinct", "nearest"] = "distinct"
    """nearest takes each prototype's nearest patch, as published. distinct gives each another image, and no suspect."""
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
        options, losses = self.options, {}
        if options.discrimination_weight:
            source = step.source.features[:, options.channels :]
            target = None if step.pseudo_labelled is None else step.pseudo_labelled.features[:, options.channels :]
            loss = discrimination_loss(source, step.labels, target, step.pseudo_labels, options.target_weight)
            losses["discrimination"] = options.discrimination_weight * loss
        if self.weights is not None:
            losses["disentangling"] = options.disentangling_weight * disentangling_loss(self.weights)
        if options.diversity_weight and options.per_class > 1:
            losses["diversity"] = options.diversity_weight * self._diversity(self.prototypes)
        return losses

    @property
    def candidates_per_class(self) -> int | None:
        return CANDIDATES_PER_CLASS if self.options.projection == "distinct" else None

    def projection_points(self, epochs: float) -> list[float]:
        start = self.options.projection_start
        if (count := self.options.projections) == "epoch":
            epochs = min(epochs, PUBLISHED_EPOCHS)  # or a small source would be passed over thousands of times
            return [epoch / epochs for epoch in range(max(1, round(start * epochs)), round(epochs))]
        return [start + (1 - start) * number / count for number in range(count)]

    @torch.no_grad()
    def project(self, examples: Examples) -> None:
        """Projection: one pass finds each prototype's image, and a second, over those images alone, its patch."""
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
                self.origin_images[at], self.origin_domains[at] = int(examples.images[row]), int(examples.domains[row])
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
