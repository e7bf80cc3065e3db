"""The default head: a class's score is an image's likeness to the three nearest labelled images of that class."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.heads.base import HeadOutput, in_fp32
from tcpl_plugin.heads.evidence import SOURCE, Evidence, EvidenceHead, Examples, Matches, Origins
from tcpl_plugin.heads.example_choice import candidates, well_spread
from tcpl_plugin.heads.example_maps import adding_up_to, hottest_boxes
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.features import Encoded, Features
from tcpl_plugin.utils.options import Options

CITED = 3
SCALE = 10
"""Turns cosines into logits."""
MOST_OF_A_CLASS, MOST_IN_ALL = 256, 10_000
"""They bound a run's size, and the time that the head adds to a prediction."""


class ExampleOptions(Options):
    width: int = Field(default=128, ge=1)
    """Size of the learned features."""
    backbone_share: float = Field(default=0.5, ge=0, le=1)
    """The share of a similarity that is the backbone's own. The rest is learned."""
    per_class: int | None = Field(default=None, ge=1)
    """The most labelled images of a class that the run keeps. By default 256, or fewer to stay within 10,000 in all."""


class ExampleHead(EvidenceHead):
    """Scores each class by the three of its labelled images that are most similar to the image.

    A similarity is a weighted mean of two cosines: of the backbone's own features, and of a learned linear function
    of them. Training fits that function with a cosine classifier, whose output is `logits`, and needs no examples.
    Once the head has examples, `scores` rests on them alone. Until then it gives the logits.

    Both cosines are linear in an image's cells, so each cell has an exact share of a similarity (Stylianou, Souvenir
    and Pless, arXiv 1901.00536). Its arguments are a `Head`'s.

    Example:
        head = ExampleHead(512, 31)
        loss = F.cross_entropy(head(maps).logits, labels)  # maps are (B, 512, H, W)
        ...
        head.eval().project(Examples.of(source_maps, source_labels))  # after training
        scores = head.scores(head(maps))  # (B, 31)
        evidence = head.evidence(maps, scores.argmax(1))
    """

    options_type = ExampleOptions
    unit_name = "example"
    centre: Tensor
    keys: Tensor
    """(N, width + D). The examples, as `_embed` gives them."""
    rows: Tensor
    """(C, U). Each example's row in `keys`."""
    images: Tensor
    """(C, U). Each example's number among the labelled images, or UNSET."""

    def __init__(self, in_features: int, num_classes: int, options: ExampleOptions | None = None) -> None:
        super().__init__(in_features, num_classes, options)
        width = self.options.width
        self.learned = nn.Linear(in_features, width, bias=False)
        self.norm = nn.BatchNorm1d(width)
        self.classifier = nn.Linear(width, num_classes, bias=False)
        self.register_buffer("centre", torch.zeros(in_features))
        self.register_buffer("keys", torch.zeros(0, width + in_features))
        self.register_buffer("rows", torch.zeros(num_classes, CITED, dtype=torch.long))
        self.register_buffer("images", torch.full((num_classes, CITED), UNSET))

    @in_fp32
    def forward(self, encoded: Encoded) -> HeadOutput:
        pooled = Features.of(encoded).pooled
        features = self.norm(self.learned(pooled))
        cosines = F.linear(F.normalize(features, dim=1), F.normalize(self.classifier.weight, dim=1))
        return HeadOutput(SCALE * cosines, features, pooled)

    @in_fp32
    def embedding(self, encoded: Encoded) -> Tensor:
        return self._embed_pooled(Features.of(encoded).pooled)

    def scores(self, output: HeadOutput) -> Tensor:
        if not len(self.keys):
            return output.logits
        _, similarity, weight = _nearest(self._similarities(output.features, output.detail))
        # A class with no example gets the lowest score that there can be.
        return torch.where(weight[..., 0] > 0, (similarity * weight).sum(-1), -SCALE)

    @torch.no_grad()
    def project(self, examples: Examples) -> None:
        """Choose the labelled images that may be cited, and keep what the present weights see in them."""
        quota = self.options.per_class or max(CITED, min(MOST_OF_A_CLASS, MOST_IN_ALL // self.num_classes))
        offered = candidates(examples, quota)
        pooled = torch.cat([encoded.pooled.cpu() for _, encoded in examples.encode(offered)])
        labels, centre, kept = examples.labels[offered], pooled.mean(0), []
        for label in range(self.num_classes):
            members = (labels == label).nonzero()[:, 0]
            kept.append(members[well_spread(pooled[members] - centre, examples.of_target[offered[members]], quota)])
        sizes = torch.tensor([len(members) for members in kept])
        in_use = torch.arange(max(CITED, int(sizes.max()))) < sizes[:, None]
        order, device = torch.cat(kept), self.centre.device
        rows = torch.zeros(in_use.shape, dtype=torch.long).masked_scatter(in_use, torch.arange(len(order)))
        self.centre.copy_(centre)
        self.keys = self._embed_pooled(pooled[order].to(device))
        self.rows = rows.to(device)
        self.images = examples.images[offered[order]][rows].masked_fill(~in_use, UNSET).to(device)

    @in_fp32
    def evidence(self, encoded: Encoded, classes: Tensor) -> Evidence:
        """Each map adds up to its term, similarity × weight. A box is the whole input where its map is flat."""
        if not len(self.keys):
            raise TcplError("This head has no examples yet. Call `project` first.")
        features = Features.of(encoded)
        similarities = self.matches(features).similarity
        units, similarity, weight = _nearest(similarities[torch.arange(classes.shape[0]).to(classes), classes])
        shares = self._shares(features, self.keys[self.rows[classes[:, None], units]])
        maps = adding_up_to(shares, similarity) * weight[..., None, None]
        return Evidence(units.masked_fill(weight == 0, UNSET), similarity, weight, hottest_boxes(maps), maps)

    @in_fp32
    def cited_maps(self, pooled: Tensor, cited: Features, similarity: Tensor, weight: Tensor) -> Tensor:
        """(N, H, W). For N terms, the map on the `cited` picture of its likeness to the image's `pooled` features."""
        shares = self._shares(Features.of(cited), self._embed_pooled(pooled)[:, None])[:, 0]
        return adding_up_to(shares, similarity) * weight[:, None, None]

    def matches(self, encoded: Encoded) -> Matches:
        output = self(encoded)
        similarity = self._similarities(output.features, output.detail)
        return Matches(similarity, similarity)

    def origins(self) -> Origins:
        return Origins(self.images, torch.full_like(self.images, SOURCE))

    def unit_weights(self) -> Tensor:
        return (self.images != UNSET).float()

    def remove(self, units: Tensor) -> None:
        self.keys[self.rows[units & (self.images != UNSET)]] = 0
        self.images.masked_fill_(units, UNSET)

    def _factors(self, learned: Tensor, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """(B, 1) each. They bring an image's two kinds of features to the lengths that make a product a similarity."""
        share, parts = self.options.backbone_share, (learned, pooled - self.centre)
        lengths = [part.norm(dim=1, keepdim=True).clamp(min=1e-12) for part in parts]
        return (1 - share) ** 0.5 / lengths[0], share**0.5 / lengths[1]

    def _embed(self, learned: Tensor, pooled: Tensor) -> Tensor:
        """Unit vectors (B, width + D), whose products are the similarities."""
        for_learned, for_own = self._factors(learned, pooled)
        return torch.cat([learned * for_learned, (pooled - self.centre) * for_own], 1)

    def _embed_pooled(self, pooled: Tensor) -> Tensor:
        return self._embed(self.norm(self.learned(pooled)), pooled)

    @in_fp32
    def _similarities(self, learned: Tensor, pooled: Tensor) -> Tensor:
        """(B, C, U), and -inf where a class has no such example."""
        return F.linear(self._embed(learned, pooled), self.keys)[:, self.rows].masked_fill(
            self.images == UNSET, -torch.inf
        )

    def _shares(self, features: Features, others: Tensor) -> Tensor:
        """(B, K, H, W). Each cell's share of the similarity to `others` (B, K, width + D), but for a constant."""
        for_learned, for_own = self._factors(self.norm(self.learned(features.pooled)), features.pooled)
        learned, own = others.split([self.options.width, len(self.centre)], 2)
        gain = self.norm.weight * (self.norm.running_var + self.norm.eps).rsqrt()  # type: ignore[operator]
        slopes = (learned * gain) @ self.learned.weight * for_learned[:, None] + own * for_own[:, None]
        height, width = features.maps.shape[2:]
        return (slopes @ features.maps.flatten(2)).unflatten(2, (height, width)) / (height * width)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """How many examples there are depends on the data."""
        for name in ("keys", "rows", "images"):
            if prefix + name in state_dict:
                setattr(self, name, getattr(self, name).new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _nearest(similarities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The positions, similarities and weights (..., 3) of the terms. Fewer than three examples share the weight."""
    similarity, positions = similarities.topk(CITED)
    exists = similarity > -2
    weight = SCALE * exists.float() / exists.sum(-1, keepdim=True).clamp(min=1)
    return positions, similarity.masked_fill(~exists, 0), weight
