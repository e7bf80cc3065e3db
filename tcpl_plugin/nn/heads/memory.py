"""The Interpretable Deep Classifier of Zhang, Yao, Qiu and Mei (arXiv 2211.08249)."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.labelers.suspects import LEAST_SUPPORT, label_support
from tcpl_plugin.nn.heads.base import HeadOutput, Step, in_fp32
from tcpl_plugin.nn.heads.evidence import SOURCE, Evidence, EvidenceHead, Examples, Origins
from tcpl_plugin.nn.heads.example_maps import adding_up_to, hottest_boxes
from tcpl_plugin.nn.heads.linear import LinearHead, LinearOptions
from tcpl_plugin.nn.heads.memory_bank import SHARPNESS, MemoryBank
from tcpl_plugin.utils.features import Encoded, Features
from tcpl_plugin.utils.ranks import gathered_in_step
from tcpl_plugin.utils.sampling import UNSET, spread_by_class

SLOTS_IN_ALL, FEWEST_SLOTS, MOST_SLOTS = 4096, 8, 128
"""By default the classes share the first, and each gets between the other two."""
ROWS_AT_ONCE = 256
EVEN_SIMILARITY = 0.5
"""The part of (cosine + 1) / 2 that every image gets. Left in, it would make every map look flat."""
IDC_PAPER = {"slots": 512, "neighbours": 4, "score": "sum", "values": "learned", "value_lr": 1e-5}
"""The published settings, as in the recipe `idc-paper`."""


class MemoryOptions(LinearOptions):
    slots: int | None = Field(default=None, ge=1)
    """Slots in each class's bank (N_m). By default 4,096 in all, and from 8 to 128 a class."""
    neighbours: int = Field(default=3, ge=1)
    """Nearest slots read in each bank (k)."""
    score: Literal["mean", "sum"] = "mean"
    """A class's score is the mean of similarity × value over the slots read, or as published the sum."""
    values: Literal["support", "learned"] = "support"
    """A slot's value is how far the other images support its label, or as published is learned in the steps."""
    value_lr: float = Field(default=1e-5, ge=0)
    """Learning rate of learned values' own Adam. At 0 the head is plain nearest neighbours."""


class MemoryHead(LinearHead, EvidenceHead):
    """IDC's head: a linear classifier trains the features, and a memory of source images gives the prediction.

    P_c = Σ (cosine + 1) / 2 · value, over the k slots that are read in the bank of class c. It takes feature maps
    (B, D, H, W) or their pooled vectors. While the memory is empty, the linear classifier answers. The default options
    are ours, and the recipe `idc-paper` holds the published ones.
    Reference: Zhang, Yao, Qiu and Mei, "Explaining Cross-Domain Recognition with Interpretable Deep Classifier",
    arXiv 2211.08249.

    Args:
        in_features: D, the backbone's width.
        num_classes: How many classes there are. Each has a bank.
        options: A `MemoryHead.options_type`.

    Example:
        head = MemoryHead(512, 31)
        output = head(maps)  # (B, 512, H, W)
        head.observe(Step(output, labels))  # writes to the memory
        scores = head.scores(output)  # (B, 31)
    """

    options_type = MemoryOptions

    def __init__(self, in_features: int, num_classes: int, options: MemoryOptions | None = None) -> None:
        super().__init__(in_features, num_classes, options)
        options = self.options
        self.bank = MemoryBank(
            num_classes,
            options.slots or _default_slots(num_classes),
            self.features_dim,
            options.neighbours,
            summed=options.score == "sum",
            by_contribution=options.values == "support",
        )

    @classmethod
    def sized_for(cls, options: MemoryOptions, class_sizes: Tensor) -> MemoryOptions:
        slots = options.slots or _default_slots(len(class_sizes))
        return options.model_copy(update={"slots": min(slots, max(int(class_sizes.max()), options.neighbours))})

    @property
    def candidates_per_class(self) -> int:
        return self.bank.slots

    def scores(self, output: HeadOutput) -> Tensor:
        classes = torch.arange(self.num_classes, device=output.features.device)
        reading = self.bank.read(self.bank.similarities(output.features), classes)
        # A copy that took only the parameters, as a mean teacher does, has an empty memory.
        return torch.where(self.bank.filled.any(), self.bank.scores(reading, classes), output.logits / SHARPNESS)

    def confidence(self, scores: Tensor) -> Tensor:
        return scores.amax(1).clamp(0, 1)

    def probabilities(self, output: HeadOutput) -> Tensor:
        return (SHARPNESS * self.scores(output)).softmax(1)

    def nearest_class(self, output: HeadOutput) -> Tensor:
        return self.bank.similarities(output.features).amax(2).argmax(1)

    @torch.no_grad()
    def observe(self, step: Step) -> dict[str, Tensor]:
        # Every rank sees the whole step, so that their banks stay the same.
        features, labels = gathered_in_step(step.source.features.float()), gathered_in_step(step.labels)
        images = torch.full_like(labels, UNSET) if step.images is None else gathered_in_step(step.images)
        figures = {}
        self.bank.grow_older()
        if self.options.values == "learned":
            figures["memory"] = self._learn(features, gathered_in_step(step.source.logits), labels, images)
            if step.target is not None:  # a slot that the target reads stays, and keeps what it has learned
                predicted = gathered_in_step(step.target.logits).argmax(1)
                similarities = self._within(gathered_in_step(step.target.features), predicted)
                self.bank.mark_read(self.bank.read(similarities, predicted), predicted)
        self.bank.write(features, labels, images)
        return figures

    @torch.no_grad()
    def project(self, examples: Examples) -> None:
        """Fill the banks anew with clean source images, and give each its value."""
        offered = (examples.domains == SOURCE).nonzero()[:, 0]
        rows = offered[spread_by_class(examples.labels[offered], self.bank.slots)]
        batches = [(self.features(encoded), encoded.pooled.cpu()) for _, encoded in examples.encode(rows)]
        features, pooled = map(torch.cat, zip(*batches, strict=True))
        labels, images = examples.labels[rows].to(features.device), examples.images[rows].to(features.device)
        if self.options.values == "learned":
            parts = zip(features.split(ROWS_AT_ONCE), labels.split(ROWS_AT_ONCE), strict=True)
            values = torch.cat([self.source_values(*part) for part in parts])
        else:
            values = self.bank.first_value * _support(pooled, examples, rows).to(features.device)
        self.bank.refill(features, labels, images, values)

    @in_fp32
    def evidence(self, encoded: Encoded, classes: Tensor) -> Evidence:
        """Each map adds up to its term, similarity × weight. A box is the whole input where its map is flat."""
        reading = self.bank.read(self._within(self.features(encoded), classes), classes)
        slots = reading.slots.masked_fill(reading.share == 0, UNSET)
        weights = self.bank.weights(reading, classes)
        shares = self._shares(Features.of(encoded), self.bank.keys[classes[:, None], reading.slots])
        maps = adding_up_to(shares, reading.similarity) * weights[..., None, None]
        boxes = hottest_boxes(adding_up_to(shares, reading.similarity - EVEN_SIMILARITY))
        return Evidence(slots, reading.similarity, weights, boxes, maps)

    @in_fp32
    def cited_map(self, pooled: Tensor, cited: Features, similarity: float) -> Tensor:
        """(H, W). Each cell's share, on one `cited` picture, of its `similarity` to an image's `pooled` (1, D)."""
        shares = self._shares(cited, F.normalize(self.bottleneck(pooled))[:, None])[0, 0]
        return adding_up_to(shares, shares.new_tensor(similarity))

    def weakest_evidence(self, encoded: Encoded, classes: Tensor, count: int) -> Evidence:
        """The slots of each image's class that would contribute least, as the paper's figure 5 shows them."""
        similarity = self._within(self.features(encoded), classes)
        weight = self.bank.values[classes] * self.bank.read(similarity, classes).share[:, :1]
        empty = ~self.bank.filled[classes]
        ranked = (similarity * weight).masked_fill(empty, torch.inf)
        slots = ranked.topk(min(count, self.bank.slots), largest=False).indices
        units = slots.masked_fill(empty.gather(1, slots), UNSET)
        return Evidence(units, similarity.gather(1, slots), weight.gather(1, slots))

    def origins(self) -> Origins:
        return Origins(self.bank.images, torch.full_like(self.bank.images, SOURCE))

    def source_values(self, features: Tensor, labels: Tensor) -> Tensor:
        """The value of the class's nearest slot, which for an image in the bank is its own."""
        return self.bank.values[labels, self._within(features, labels).argmax(1)]

    def remove(self, units: Tensor) -> None:
        self.bank.images.masked_fill_(units, UNSET)
        self.bank.keys.masked_fill_(units[..., None], 0)

    def _learn(self, features: Tensor, logits: Tensor, labels: Tensor, images: Tensor) -> Tensor:
        """One step of the values on (P_true - 1)² + P_rival². The rival is the linear classifier's best wrong class."""
        own_class = F.one_hot(labels, self.num_classes).bool()
        classes = torch.stack([labels, logits.masked_fill(own_class, -torch.inf).argmax(1)], 1)
        similarities = self.bank.similarities_within(features, classes)
        # An image must not vouch for itself, or every slot would look representative of its class.
        is_own = (self.bank.images[classes] == images[:, None, None]) & (images != UNSET)[:, None, None]
        reading = self.bank.read(similarities.masked_fill(is_own, -1), classes)
        true, rival = self.bank.scores(reading, classes).unbind(1)
        misses = torch.stack([true - 1, rival], 1)
        self.bank.learn(reading, classes, 2 * misses, self.options.value_lr)
        return misses.square().sum(1).mean()

    def _shares(self, encoded: Features, keys: Tensor) -> Tensor:
        """(B, K, H, W). Each cell's share of the similarity to K keys, but for a part that all cells have alike.

        Given which of its ReLUs are on, the bottleneck is affine in the mean of the cells.
        """
        features = self.features(encoded)
        linear, norm = self.bottleneck[:2]
        assert isinstance(linear, nn.Linear)
        assert isinstance(norm, nn.BatchNorm1d)
        gain = norm.weight * (norm.get_buffer("running_var") + norm.eps).rsqrt()
        slopes = gain * (features > 0) / (2 * features.norm(dim=1, keepdim=True).clamp(min=1e-12))
        filters = (keys * slopes[:, None]) @ linear.weight
        height, width = encoded.maps.shape[2:]
        return (filters @ encoded.maps.flatten(2)).unflatten(2, (height, width)) / (height * width)

    def _within(self, features: Tensor, classes: Tensor) -> Tensor:
        return self.bank.similarities_within(features, classes[:, None])[:, 0]


def _default_slots(num_classes: int) -> int:
    return min(max(SLOTS_IN_ALL // num_classes, FEWEST_SLOTS), MOST_SLOTS)


def _support(pooled: Tensor, examples: Examples, rows: Tensor) -> Tensor:
    """From 0 to 1 for each of `rows`. The backbone's features are asked, as they have learned the labels least."""
    labels = examples.labels[rows]
    support = label_support(pooled, labels).masked_fill(examples.of_target[rows], 1)
    support = torch.where(examples.doubted[rows], support.clamp(max=LEAST_SUPPORT), support)
    # A class's best image has the full value, or a class that is hard to tell would lose every answer.
    best = support.new_zeros(int(labels.max()) + 1).scatter_reduce(0, labels, support, "amax")
    return 1 - (best[labels] - support)
