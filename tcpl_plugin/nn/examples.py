"""The default head: a class's score is an image's likeness to the three nearest labelled images of that class."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.nn.head import (
    SOURCE,
    Evidence,
    EvidenceHead,
    Examples,
    HeadOutput,
    Origins,
    Step,
    in_fp32,
    known_cross_entropy,
)
from tcpl_plugin.nn.patches import adding_up_to, hottest_boxes
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.features import Encoded, Features
from tcpl_plugin.utils.options import Options
from tcpl_plugin.utils.sampling import UNSET

CITED = 3
SCALE = 10
"""Turns cosines into logits."""
SOFTENING = 2.5
"""The temperature of a second cross-entropy. It goes on drawing a class together after the first is satisfied, so that
any three of its images speak for it."""
KEPT_OF_A_CLASS = 40
"""With more, a little noise more often changes which are cited. With fewer, they are less like the image."""
FEWEST_IN_ALL, MOST_IN_ALL = 200, 10_000
"""The second bounds a run's size, and the time that the head adds to a prediction."""

CANDIDATES_A_PLACE = 4
"""A large class is thinned to this many images for each one that is kept, before any is encoded."""
K_MEANS_ROUNDS = 5


class ExampleOptions(Options):
    width: int = Field(default=256, ge=1)
    """Size of the learned features."""
    backbone_share: float = Field(default=0.5, ge=0, le=1)
    """The share of a similarity that is the backbone's own. The rest is learned."""
    per_class: int | None = Field(default=None, ge=1)
    """The most labelled images of a class that the run keeps. By default 40, within 200 to 10,000 in all."""


class ExampleHead(EvidenceHead):
    """Scores each class by the three of its labelled images that are nearest by the backbone's own features.

    The similarity to each is a weighted mean of two cosines: of those features, and of a learned linear function of
    them. Training fits that function with a cosine classifier, whose output is `logits`, and needs no examples.
    Once the head has examples, `scores` rests on them alone. Until then it gives the logits.

    Both cosines are linear in an image's cells, so each cell has an exact share of a similarity (Stylianou, Souvenir
    and Pless, arXiv 1901.00536). Its arguments are a `Head`'s.

    Example:
        head = ExampleHead(512, 31)
        output = head(maps)  # (B, 512, H, W)
        loss = F.cross_entropy(output.logits, labels) + sum(head.losses(Step(output, labels)).values())
        ...
        head.eval().project(Examples.of(source_maps, source_labels))  # after training
        scores = head.scores(head(maps))  # (B, 31)
        evidence = head.evidence(maps, scores.argmax(1))
    """

    options_type = ExampleOptions
    own_keys: Tensor
    """(N, D). The backbone's features of the examples, of length 1."""
    learned_keys: Tensor
    """(N, width), of length 1."""
    rows: Tensor
    """(C, U). Each example's row in the keys."""
    images: Tensor
    """(C, U). Each example's number among the labelled images, or UNSET."""

    def __init__(self, in_features: int, num_classes: int, options: ExampleOptions | None = None) -> None:
        super().__init__(in_features, num_classes, options)
        width = self.options.width
        self.learned = nn.Linear(in_features, width, bias=False)
        self.norm = nn.BatchNorm1d(width)
        self.classifier = nn.Linear(width, num_classes, bias=False)
        self.register_buffer("own_keys", torch.zeros(0, in_features))
        self.register_buffer("learned_keys", torch.zeros(0, width))
        self.register_buffer("rows", torch.zeros(num_classes, CITED, dtype=torch.long))
        self.register_buffer("images", torch.full((num_classes, CITED), UNSET))

    @in_fp32
    def forward(self, encoded: Encoded) -> HeadOutput:
        pooled = Features.of(encoded).pooled
        features = self._learned(pooled)
        cosines = F.linear(F.normalize(features, dim=1), F.normalize(self.classifier.weight, dim=1))
        return HeadOutput(SCALE * cosines, features, pooled)

    def losses(self, step: Step) -> dict[str, Tensor]:
        parts = [(step.source, step.labels), (step.pseudo_labelled, step.pseudo_labels)]
        soft = [known_cross_entropy(part.logits / SOFTENING, labels) for part, labels in parts if part is not None]
        return {"compactness": SOFTENING * torch.stack(soft).sum()} if soft else {}

    @in_fp32
    def embedding(self, encoded: Encoded) -> Tensor:
        own, learned = self._keys(Features.of(encoded).pooled)
        share = self.options.backbone_share
        return torch.cat([share**0.5 * own, (1 - share) ** 0.5 * learned], 1)

    def scores(self, output: HeadOutput) -> Tensor:
        if not len(self.own_keys):
            return output.logits
        _, similarity, weight = self._terms(output.detail, output.features)
        # A class with no example gets the lowest score that there can be.
        scores = torch.where(weight[..., 0] > 0, (similarity * weight).sum(-1), -SCALE)
        return torch.where((self.images != UNSET).any(), scores, output.logits)

    @property
    def quota(self) -> int:
        """The most examples that a class keeps."""
        in_all = min(max(KEPT_OF_A_CLASS * self.num_classes, FEWEST_IN_ALL), MOST_IN_ALL)
        return self.options.per_class or max(CITED, in_all // self.num_classes)

    @property
    def candidates_per_class(self) -> int:
        return CANDIDATES_A_PLACE * self.quota

    def reserve(self) -> None:
        """Make room for all the examples now, so that the buffers keep their shapes, as an EMA of the model needs."""
        shape = self.num_classes, max(CITED, self.quota)
        self.rows = self.rows.new_zeros(shape)
        self.images = self.images.new_full(shape, UNSET)
        self.own_keys = self.own_keys.new_zeros(self.rows.numel(), self.own_keys.shape[1])
        self.learned_keys = self.learned_keys.new_zeros(self.rows.numel(), self.options.width)

    @torch.no_grad()
    def project(self, examples: Examples) -> None:
        """Choose the labelled images that may be cited, and keep what the present weights see in them."""
        quota = self.quota
        offered = candidates(examples, quota)
        if not len(offered):
            raise TcplError("The head needs labelled images to cite, and has none.")
        pooled = torch.cat([encoded.pooled.cpu() for _, encoded in examples.encode(offered)])
        labels, centred, kept = examples.labels[offered], pooled - pooled.mean(0), []
        for label in range(self.num_classes):
            members = (labels == label).nonzero()[:, 0]
            kept.append(members[well_spread(centred[members], examples.of_target[offered[members]], quota)])
        sizes = torch.tensor([len(members) for members in kept])
        in_use = torch.arange(max(self.rows.shape[1], int(sizes.max()))) < sizes[:, None]
        order, device = torch.cat(kept), self.rows.device
        rows = torch.zeros(in_use.shape, dtype=torch.long).masked_scatter(in_use, torch.arange(len(order)))
        spare_rows = 0, 0, 0, max(0, len(self.own_keys) - len(order))
        own_keys, self.learned_keys = (F.pad(keys, spare_rows) for keys in self._keys(pooled[order].to(device)))
        self.own_keys = own_keys.half().float()  # as they are stored
        self.rows = rows.to(device)
        self.images = examples.images[offered[order]][rows].masked_fill(~in_use, UNSET).to(device)

    @in_fp32
    def evidence(self, encoded: Encoded, classes: Tensor) -> Evidence:
        """Each map adds up to its term, similarity × weight. A box is the whole input where its map is flat."""
        if not len(self.own_keys):
            raise TcplError("This head has no examples yet. Call `project` first.")
        features = Features.of(encoded)
        terms = self._terms(features.pooled, self._learned(features.pooled))
        units, similarity, weight = (part[torch.arange(classes.shape[0]).to(classes), classes] for part in terms)
        rows = self.rows[classes[:, None], units]
        shares = self._shares(features, self.own_keys[rows], self.learned_keys[rows])
        maps = adding_up_to(shares, similarity) * weight[..., None, None]
        return Evidence(units.masked_fill(weight == 0, UNSET), similarity, weight, hottest_boxes(maps), maps)

    @in_fp32
    def cited_map(self, pooled: Tensor, cited: Features, similarity: float) -> Tensor:
        """(H, W). Each cell's share, on one `cited` picture, of its `similarity` to an image's `pooled` (1, D)."""
        shares = self._shares(cited, *(key[:, None] for key in self._keys(pooled)))[0, 0]
        return adding_up_to(shares, shares.new_tensor(similarity))

    def origins(self) -> Origins:
        return Origins(self.images, torch.full_like(self.images, SOURCE))

    def remove(self, units: Tensor) -> None:
        rows = self.rows[units & (self.images != UNSET)]
        self.own_keys[rows], self.learned_keys[rows] = 0, 0
        self.images.masked_fill_(units, UNSET)

    def _learned(self, pooled: Tensor) -> Tensor:
        return self.norm(self.learned(pooled))

    def _keys(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        return F.normalize(pooled), F.normalize(self._learned(pooled))

    @in_fp32
    def _terms(self, pooled: Tensor, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The examples, similarities and weights (B, C, 3). Fewer than three examples share the whole weight."""
        to_all = F.linear(F.normalize(pooled), self.own_keys)[:, self.rows]
        own, units = to_all.masked_fill(self.images == UNSET, -3).topk(CITED)
        learned = F.linear(F.normalize(features.float()), self.learned_keys)[:, self.rows].gather(2, units)
        exists, share = (own > -2).float(), self.options.backbone_share
        similarity = exists * (share * own + (1 - share) * learned)
        return units, similarity, SCALE * exists / exists.sum(2, keepdim=True).clamp(min=1)

    def _shares(self, features: Features, own_keys: Tensor, learned_keys: Tensor) -> Tensor:
        """(B, K, H, W). Each cell's share of the similarity to K keys, but for a part that all cells have alike."""
        (maps, pooled), share = features, self.options.backbone_share
        gain = self.norm.weight * (self.norm.get_buffer("running_var") + self.norm.eps).rsqrt()
        own = own_keys / _length(pooled)
        learned = (learned_keys * gain) @ self.learned.weight / _length(self._learned(pooled))
        height, width = maps.shape[2:]
        return ((share * own + (1 - share) * learned) @ maps.flatten(2)).unflatten(2, (height, width)) / height / width

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """The keys are most of the head's size. In use they are fp32, which a CPU multiplies faster."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}own_keys"] = self.own_keys.half()
        for name in ("rows", "images"):  # copies, since an EMA writes its means into a state_dict's tensors
            destination[prefix + name] = getattr(self, name).clone()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """How many examples there are depends on the data."""
        for name in ("own_keys", "learned_keys", "rows", "images"):
            if prefix + name in state_dict:
                setattr(self, name, getattr(self, name).new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _length(vectors: Tensor) -> Tensor:
    return vectors.norm(dim=1).clamp(min=1e-12)[:, None, None]


def candidates(examples: Examples, quota: int) -> Tensor:
    """The rows worth encoding, in order."""
    labelled = (examples.domains == SOURCE) & ~examples.doubted
    chosen = [torch.arange(0)]
    for label in examples.labels[labelled].unique():
        members = (labelled & (examples.labels == label)).nonzero()[:, 0]
        chosen += [members[examples.of_target[members]], members[_strided(len(members), CANDIDATES_A_PLACE * quota)]]
    return torch.cat(chosen).unique()


def well_spread(features: Tensor, preferred: Tensor, count: int) -> Tensor:
    """At most `count` rows, in order: the `preferred`, and then the row nearest to each centre of a k-means."""
    if len(features) <= count:
        return torch.arange(len(features))
    priority, others = 2 * preferred.long(), (~preferred).nonzero()[:, 0]
    places = count - int(preferred.sum())
    if places > 0:
        points = F.normalize(features[others], dim=1)
        centres = points[_strided(len(points), places)]
        for _ in range(K_MEANS_ROUNDS):
            sums = torch.zeros_like(centres).index_add(0, (points @ centres.T).argmax(1), points)
            centres = F.normalize(sums, dim=1)
        priority[others[(centres @ points.T).argmax(1)]] = 1
    return priority.argsort(descending=True, stable=True)[:count].sort().values


def _strided(size: int, count: int) -> Tensor:
    count = min(size, count)
    return torch.arange(count) * size // count
