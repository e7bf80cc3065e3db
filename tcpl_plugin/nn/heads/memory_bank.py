"""IDC's memory: for each class, slots of a key, a learned value, an age and a source image."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.nn.heads.base import in_fp32
from tcpl_plugin.utils.sampling import UNSET, rank_in_class

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8
SHARPNESS = 40
"""Turns scores into logits: those of rival classes are only a few hundredths apart."""
# With up to this many classes, one product with every bank costs less than copying out the banks that are wanted.
FEW_CLASSES = 64
# Steps of fp32 between 0.5 and 1, for ranking similarities as whole numbers.
RESOLUTION = 2**24


class Reading(NamedTuple):
    """The k nearest slots (..., k) of a bank. `share` is each one's factor in the score, or 0 if it is empty."""

    slots: Tensor
    similarity: Tensor
    share: Tensor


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
        self.neighbours, self.summed, self.by_contribution = min(neighbours, slots), summed, by_contribution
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
        return self.values[classes[..., None], reading.slots] * reading.share

    def scores(self, reading: Reading, classes: Tensor) -> Tensor:
        """The sum or the mean of similarity × value over the slots read; 0 for an empty bank."""
        return (reading.similarity * self.weights(reading, classes)).sum(-1)

    def learn(self, reading: Reading, classes: Tensor, error: Tensor, rate: float) -> None:
        """One Adam step on the values. `error` (B, n) is the slope of each image's loss in its scores for `classes`."""
        slopes = error[..., None] * reading.similarity * reading.share / len(error)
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
        self.ages *= self._total_by_slot(reading, classes, reading.share) == 0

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
        self.keys[at], self.images[at], self.values[at] = F.normalize(keys, dim=1), images, values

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
    """The slots with the largest whole numbers. Ties go to the lower slot; topk alone settles them by device."""
    slots = ranks.shape[-1]
    return (ranks * slots - torch.arange(slots, device=ranks.device)).topk(count, dim=-1).indices
