"""The Interpretable Deep Classifier of Zhang, Yao, Qiu and Mei (arXiv 2211.08249)."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.nn.heads.base import HeadOutput, Step
from tcpl_plugin.nn.heads.evidence import SOURCE, Evidence, EvidenceHead, Examples, Origins
from tcpl_plugin.nn.heads.linear import LinearHead, LinearOptions
from tcpl_plugin.nn.heads.memory_bank import SHARPNESS, MemoryBank
from tcpl_plugin.utils.features import Encoded
from tcpl_plugin.utils.ranks import gathered
from tcpl_plugin.utils.sampling import UNSET


class MemoryOptions(LinearOptions):
    slots: int = Field(default=512, ge=1)
    """Slots in each class's bank (N_m)."""
    neighbours: int = Field(default=3, ge=1)
    """Nearest slots read in each bank (k)."""
    score: Literal["mean", "sum"] = "mean"
    """A class's score is the mean of similarity × value over the slots read, or as published the sum."""
    loss: Literal["logistic", "squared"] = "logistic"
    """What the values minimise. squared pulls the true class's score to 1, and its closest rival's to 0."""
    value_lr: float = Field(default=1e-4, ge=0)
    """Learning rate of the values' own Adam. At 0 the head is plain nearest neighbours."""


class MemoryHead(LinearHead, EvidenceHead):
    """IDC's head: a linear classifier trains the features, and a memory of source images gives the prediction.

    It takes feature maps (B, D, H, W) or their pooled vectors. The default options are ours, and the recipe
    `idc-paper` holds the published ones.
    Reference: Zhang, Yao, Qiu and Mei, "Explaining Cross-Domain Recognition with Interpretable Deep Classifier",
    arXiv 2211.08249.

    Args:
        in_features: D, the backbone's width.
        num_classes: How many classes there are. Each has a bank.
        options: A `MemoryHead.options_type`.

    Example:
        head = MemoryHead(512, 31)
        output = head(maps)  # (B, 512, H, W)
        head.observe(Step(output, labels, image_indices))  # writes to the memory
        scores = head.scores(output)  # (B, 31)
    """

    options_type = MemoryOptions

    def __init__(self, in_features: int, num_classes: int, options: MemoryOptions | None = None) -> None:
        super().__init__(in_features, num_classes, options)
        options = self.options
        self.bank = MemoryBank(
            num_classes, options.slots, self.features_dim, options.neighbours, options.score == "sum"
        )

    def scores(self, output: HeadOutput) -> Tensor:
        reading = self.bank.read(self.bank.similarities(output.features))
        return self.bank.scores(reading, torch.arange(self.num_classes, device=output.features.device))

    def confidence(self, scores: Tensor) -> Tensor:
        return scores.amax(1).clamp(0, 1)

    def probabilities(self, output: HeadOutput) -> Tensor:
        return (SHARPNESS * self.scores(output)).softmax(1)

    def nearest_class(self, output: HeadOutput) -> Tensor:
        return self.bank.similarities(output.features).amax(2).argmax(1)

    @torch.no_grad()
    def observe(self, step: Step) -> dict[str, Tensor]:
        # Every rank sees the whole step, so that their banks stay the same.
        features, logits, labels, images = map(
            gathered, (step.source.features, step.source.logits, step.labels, step.images)
        )
        own_class = F.one_hot(labels, self.num_classes).bool()
        classes = torch.stack([labels, logits.masked_fill(own_class, -torch.inf).argmax(1)], 1)
        similarities = self.bank.similarities_within(features, classes)
        # An image must not vouch for itself, or every slot would look representative of its class.
        others = similarities.masked_fill(self.bank.images[classes] == images[:, None, None], -1)
        reading = self.bank.read(others)
        loss, error = (_squared_loss if self.options.loss == "squared" else _logistic_loss)(
            self.bank.scores(reading, classes)
        )
        self.bank.learn(reading, classes, error, self.options.value_lr)
        self.bank.grow_older()
        if step.target is not None:
            predicted = gathered(step.target.logits).argmax(1)
            self.bank.mark_read(self.bank.read(self._within(gathered(step.target.features), predicted)), predicted)
        self.bank.write(features, labels, images)
        return {"memory": loss}

    @torch.no_grad()
    def project(self, examples: Examples) -> None:
        """Encode every key anew from its clean image, and fill empty slots with images that were never drawn."""
        device = self.bank.keys.device
        for rows, encoded in examples.encode((examples.domains == SOURCE).nonzero()[:, 0]):
            labels, images = examples.labels[rows].to(device), examples.images[rows].to(device)
            self.bank.write(self.features(encoded), labels, images, evict=False)

    def evidence(self, encoded: Encoded, classes: Tensor) -> Evidence:
        reading = self.bank.read(self._within(self.features(encoded), classes))
        slots = reading.slots.masked_fill(reading.share == 0, UNSET)
        return Evidence(slots, reading.similarity, self.bank.weights(reading, classes))

    def weakest_evidence(self, encoded: Encoded, classes: Tensor, count: int) -> Evidence:
        """The slots of each image's class that would contribute least, as the paper's figure 5 shows them."""
        similarity = self._within(self.features(encoded), classes)
        weight = self.bank.values[classes] * self.bank.read(similarity).share[:, :1]
        empty = self.bank.images[classes] == UNSET
        ranked = (similarity * weight).masked_fill(empty, torch.inf)
        slots = ranked.topk(min(count, self.options.slots), largest=False).indices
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

    def _within(self, features: Tensor, classes: Tensor) -> Tensor:
        return self.bank.similarities_within(features, classes[:, None])[:, 0]


def _squared_loss(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The mean loss of `scores` (B, 2), the true class's and its rival's, and each image's slopes (B, 2)."""
    misses = torch.stack([scores[:, 0] - 1, scores[:, 1]], 1)
    return misses.square().sum(1).mean(), 2 * misses


def _logistic_loss(scores: Tensor) -> tuple[Tensor, Tensor]:
    true, rival = (SHARPNESS * scores).unbind(1)
    push = SHARPNESS * (rival - true).sigmoid()
    return F.softplus(rival - true).mean(), torch.stack([-push, push], 1)
