"""IDC's memory bank and its head (Zhang, Yao, Qiu and Mei, arXiv 2211.08249)."""

from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.labelers.suspects import LEAST_SUPPORT, label_support
from tcpl_plugin.nn.head import SOURCE, Evidence, EvidenceHead, Examples, HeadOutput, Origins, Step, in_fp32
from tcpl_plugin.nn.linear import LinearHead, LinearOptions
from tcpl_plugin.nn.patches import adding_up_to, hottest_boxes
from tcpl_plugin.utils.features import Encoded, Features, gathered_in_step
from tcpl_plugin.utils.sampling import UNSET, rank_in_class, spread_by_class

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8
SHARPNESS = 40
"""Turns scores into logits: those of rival classes are only a few hundredths apart."""
FEW_CLASSES = 64
"""With up to this many, one product with every bank costs less than copying out the banks that are wanted."""
RESOLUTION = 2**24
"""Steps of fp32 between 0.5 and 1, for ranking similarities as whole numbers."""
SLOTS_IN_ALL, FEWEST_SLOTS, MOST_SLOTS = 4096, 8, 128
"""By default the classes divide 4,096 slots among them, and each gets from 8 to 128."""
ROWS_AT_ONCE = 256
EVEN_SIMILARITY = 0.5
"""The part of (cosine + 1) / 2 that every image gets. Left in, it would make every map look flat."""
IDC_PAPER = {"slots": 512, "neighbours": 4, "score": "sum", "values": "learned", "value_lr": 1e-5}
"""The published settings, as in the recipe `idc-paper`."""


class Reading(NamedTuple):
    """The k slots (..., k) that are read in a bank. `factor` multiplies each in the score, and is 0 if it is empty."""

    slots: Tensor
    similarity: Tensor
    factor: Tensor


class MemoryBank(nn.Module):
    """All shapes are fixed and nothing is read back to the CPU, so that a step which uses the bank compiles.

    The values and their Adam state are buffers. They learn in `learn`, in any training loop, with no optimizer to
    remember, and a slot that is written anew can start its Adam state anew.

    Args:
        summed: A score is the sum over the slots read, and not their mean.
        by_contribution: Read the slots of highest similarity × value, so that one of low value is passed over.
    """

    keys: Tensor
    values: Tensor
    ages: Tensor
    images: Tensor
    moments: Tensor
    updates: Tensor

    def __init__(
        self,
        num_classes: int,
        slots: int,
        width: int,
        neighbours: int,
        summed: bool = False,
        by_contribution: bool = False,
    ) -> None:
        super().__init__()
        self.neighbours = min(neighbours, slots)
        self.summed = summed
        self.by_contribution = by_contribution
        self.first_value = 1 / self.neighbours if summed else 1.0  # so that scores start in [0, 1]
        self.register_buffer("keys", torch.zeros(num_classes, slots, width))
        self.register_buffer("values", torch.full((num_classes, slots), self.first_value))
        self.register_buffer("ages", torch.zeros(num_classes, slots, dtype=torch.long))
        self.register_buffer("images", torch.full((num_classes, slots), UNSET))
        self.register_buffer("moments", torch.zeros(num_classes, slots, 2))
        self.register_buffer("updates", torch.zeros(num_classes, slots))

    @property
    def slots(self) -> int:
        return self.values.shape[1]

    @property
    def filled(self) -> Tensor:
        """(C, slots). A slot that was written in a plain loop has a key, and no image until it is projected."""
        return (self.images != UNSET) | (self.keys.sum(2) != 0)

    @in_fp32
    def similarities(self, queries: Tensor) -> Tensor:
        """(B, C, slots): (cosine + 1) / 2, and -1 at empty slots."""
        cosines = F.linear(F.normalize(queries, dim=1), self.keys.flatten(0, 1)).unflatten(1, self.values.shape)
        return ((cosines + 1) / 2).masked_fill(~self.filled, -1)

    @in_fp32
    def similarities_within(self, queries: Tensor, classes: Tensor) -> Tensor:
        """(B, n, slots): the same, in only the banks of `classes` (B, n)."""
        if len(self.keys) <= FEW_CLASSES:
            return self.similarities(queries)[torch.arange(classes.shape[0], device=classes.device)[:, None], classes]
        cosines = (self.keys[classes] @ F.normalize(queries, dim=1)[:, None, :, None])[..., 0]
        return ((cosines + 1) / 2).masked_fill(~self.filled[classes], -1)

    def read(self, similarities: Tensor, classes: Tensor) -> Reading:
        """From the `similarities` (..., slots) within the banks of `classes` (...)."""
        worth = similarities
        if self.by_contribution:
            worth = torch.where(similarities > -1, similarities * self.values[classes], -1)
        slots = _largest((worth * RESOLUTION).long(), self.neighbours)
        similarity = similarities.gather(-1, slots)
        filled = (similarity > -1).float()
        return Reading(slots, similarity, filled if self.summed else filled / filled.sum(-1, keepdim=True).clamp(min=1))

    def weights(self, reading: Reading, classes: Tensor) -> Tensor:
        return self.values[classes[..., None], reading.slots] * reading.factor

    def scores(self, reading: Reading, classes: Tensor) -> Tensor:
        """The sum or the mean of similarity × value over the slots read; 0 for an empty bank."""
        return (reading.similarity * self.weights(reading, classes)).sum(-1)

    def learn(self, reading: Reading, classes: Tensor, error: Tensor, rate: float) -> None:
        """One Adam step on the values. `error` (B, n) is the slope of each image's loss in its scores for `classes`."""
        slopes = error[..., None] * reading.similarity * reading.factor / len(error)
        gradient = self._total_by_slot(reading, classes, slopes)
        self.updates += 1
        corrected = []
        for order, beta in enumerate(ADAM_BETAS):
            self.moments[..., order] = beta * self.moments[..., order] + (1 - beta) * gradient ** (order + 1)
            corrected.append(self.moments[..., order] / (1 - beta**self.updates))
        self.values -= rate * corrected[0] / (corrected[1].sqrt() + ADAM_EPSILON)

    def grow_older(self) -> None:
        self.ages += 1

    def mark_read(self, reading: Reading, classes: Tensor) -> None:
        self.ages *= self._total_by_slot(reading, classes, reading.factor) == 0

    def write(self, keys: Tensor, labels: Tensor, images: Tensor) -> None:
        """Store a batch of source features. `images` is UNSET where it is not known which they are.

        An image already in the bank gets a new key and keeps its value and age. The others, in batch order, take
        empty slots and then the oldest that this batch does not use. Any left over are dropped.
        """
        size, slots = len(labels), self.values.shape[1]
        earlier = torch.ones(size, size, dtype=torch.bool, device=keys.device).tril(-1)
        same_class = labels[:, None] == labels
        known = (images != UNSET)[:, None]
        first = ~(earlier & same_class & known & (images[:, None] == images)).any(1)
        own_slot = known & (self.images[labels] == images[:, None])
        held = own_slot.any(1)
        new = first & ~held

        in_use = torch.zeros_like(self.ages).index_add(0, labels, own_slot.long()) > 0
        urgency = torch.where(self.filled, self.ages, self.ages.max() + 1).masked_fill(in_use, -1)
        queue = _largest(urgency[labels], min(size, slots))
        place = (earlier & same_class & new).sum(1)
        offered = queue.gather(1, place.clamp(max=queue.shape[1] - 1)[:, None])[:, 0]
        admitted = new & (place < slots) & (urgency[labels, offered] >= 0)
        slot = torch.where(held, own_slot.long().argmax(1), offered)

        # A row with nothing to write repeats one that has, or rewrites what is there: the shapes stay fixed.
        writes = admitted | (held & first)
        row = torch.where(writes, torch.arange(size, device=keys.device), writes.long().argmax())
        at, fresh = (labels[row], slot[row]), admitted[row]
        self.keys[at] = torch.where(writes[row, None], F.normalize(keys.float(), dim=1)[row], self.keys[at])
        self.images[at] = torch.where(fresh, images[row], self.images[at])
        self.values[at] = self.values[at].masked_fill(fresh, self.first_value)
        self.ages[at] = self.ages[at].masked_fill(fresh, 0)
        self.updates[at] = self.updates[at].masked_fill(fresh, 0)
        self.moments[at] = self.moments[at].masked_fill(fresh[:, None], 0)

    def refill(self, keys: Tensor, labels: Tensor, images: Tensor, values: Tensor) -> None:
        """Hold these images and no others. No class has more of them than slots."""
        for state in (self.keys, self.ages, self.moments, self.updates):
            state.zero_()
        self.images.fill_(UNSET)
        self.values.fill_(self.first_value)
        at = labels, rank_in_class(labels)
        self.keys[at] = F.normalize(keys, dim=1)
        self.images[at] = images
        self.values[at] = values

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """A bank may have been sized for the source that it was trained on."""
        for name, buffer in list(self.named_buffers()):
            stored = state_dict.get(prefix + name, buffer)
            if stored.shape[1] != buffer.shape[1]:
                setattr(self, name, buffer.new_empty(len(buffer), stored.shape[1], *buffer.shape[2:]))
        self.neighbours = min(self.neighbours, self.slots)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _total_by_slot(self, reading: Reading, classes: Tensor, amounts: Tensor) -> Tensor:
        positions = classes[..., None] * self.values.shape[1] + reading.slots
        totals = torch.zeros_like(self.values).flatten().index_add(0, positions.flatten(), amounts.flatten())
        return totals.view_as(self.values)


def _largest(ranks: Tensor, count: int) -> Tensor:
    """The slots with the largest whole numbers. Ties go to the lower slot; topk alone breaks them by device."""
    slots = ranks.shape[-1]
    return (ranks * slots - torch.arange(slots, device=ranks.device)).topk(count, dim=-1).indices


class MemoryOptions(LinearOptions):
    slots: int | None = Field(default=None, ge=1)
    """Slots in each class's bank (N_m). By default 4,096 in all, and from 8 to 128 a class."""
    neighbours: int = Field(default=3, ge=1)
    """Slots read in each bank (k): those of highest similarity × value, or with learned values the nearest."""
    score: Literal["mean", "sum"] = "mean"
    """A class's score is the mean of similarity × value over the slots read, or as published the sum."""
    values: Literal["support", "learned"] = "support"
    """A slot's value is how far the other images support its label, or as published is learned in the steps."""
    value_lr: float = Field(default=1e-5, ge=0)
    """Only with learned values: the rate of their own Adam. At 0 the head is plain nearest neighbours."""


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
        features = gathered_in_step(step.source.features.float())
        labels = gathered_in_step(step.labels)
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
        labels = examples.labels[rows].to(features.device)
        images = examples.images[rows].to(features.device)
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
        slots = reading.slots.masked_fill(reading.factor == 0, UNSET)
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
        weight = self.bank.values[classes] * self.bank.read(similarity, classes).factor[:, :1]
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
