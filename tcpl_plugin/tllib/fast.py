"""`--fast`: a script's batches from decoded images on the device, and its backbone in mixed precision."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from tcpl_plugin.data.views import ImageViews
from tcpl_plugin.tllib.batches import Batches
from tcpl_plugin.tllib.datasets import LoopDataset
from tcpl_plugin.tllib.transforms import augmentation_of, preprocessing_of, without_random_steps
from tcpl_plugin.utils.devices import Precision, autocast, choose_dtype
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.sampling import batch_at, generator_for

STEPS_FETCHED_AHEAD = 2


@dataclass
class FastLoader:
    """Stands in for one of a script's DataLoaders, and gives batches of the same distribution.

    `columns` are what follows the image in each item: its label, and in some scripts its domain's number.
    """

    dataset: Any
    views: ImageViews
    columns: list[Tensor]
    batch_size: int
    shuffle: bool
    drop_last: bool

    @classmethod
    def of(
        cls, loader: Any, read: LoopDataset, device: torch.device, memory_gib: float, decoded: dict[Any, Any]
    ) -> "FastLoader | None":
        """None if the dataset's items are not its files, or its transform has a step that we do not know."""
        transforms = list(dict.fromkeys(read.own_transforms))
        augment = augmentation_of(transforms[0]) if len(transforms) == 1 else None
        if augment is None or not read.files:
            return None
        preprocessing = preprocessing_of(without_random_steps(read.own_transforms[0]), [read])
        columns = [torch.tensor(read.labels)]
        if hasattr(loader.dataset, "domain_ids"):
            sizes = torch.tensor([len(part) for part in loader.dataset.datasets])
            columns.append(torch.tensor(loader.dataset.domain_ids).repeat_interleave(sizes))
        if preprocessing is None or len(read.bare[0]) != 1 + len(columns):
            return None
        how = preprocessing.scaled(read.scale), augment, device, memory_gib
        views = ImageViews(read.files, *how, grey=read.channels == 1, decoded=decoded)
        shuffle = isinstance(loader.sampler, torch.utils.data.RandomSampler)
        return cls(loader.dataset, views, columns, loader.batch_size, shuffle, loader.drop_last)

    def __len__(self) -> int:
        whole, rest = divmod(len(self.views), self.batch_size)
        return max(1, whole + (rest > 0 and not self.drop_last))

    def __iter__(self) -> Iterator[list[Tensor]]:
        order = torch.randperm(len(self.views)) if self.shuffle else torch.arange(len(self.views))
        batches = order.split(self.batch_size)[: len(self)]
        for number, indices in enumerate(batches):
            for coming in batches[number : number + STEPS_FETCHED_AHEAD]:
                self.views.prefetch(coming)
            yield self.batch(indices, torch.default_generator)

    def batch(self, indices: Tensor, generator: torch.Generator) -> list[Tensor]:
        return [self.views.weak(indices, generator), *(column[indices] for column in self.columns)]


class FastBatches(Batches):
    """Each batch depends only on the seed and the step, so that a resumed script goes on exactly."""

    def __init__(self, loader: FastLoader, role: str) -> None:
        self.loader, self.dataset, self.role, self.seed = loader, loader.dataset, role, torch.initial_seed() % 2**63

    def __len__(self) -> int:
        return len(self.loader)

    def _draw(self) -> tuple[list[Any], Tensor]:
        indices = self._indices(self.steps)
        batch = self.loader.batch(indices, generator_for(self.seed, f"{self.role} views", self.steps))
        self.loader.views.prefetch(self._indices(self.steps + STEPS_FETCHED_AHEAD))
        return batch, indices

    def _indices(self, step: int) -> Tensor:
        return batch_at(step, self.loader.batch_size, len(self.loader.views), self.seed, self.role)


def training_precision(precision: Precision, device: torch.device) -> Precision:
    """tllib's scripts have no loss scaling, which rules out fp16."""
    if precision == "fp16":
        raise TcplError("fp16 needs loss scaling, which tllib's scripts lack. Use --precision bf16 or auto.")
    return "bf16" if choose_dtype(precision, device) == torch.bfloat16 else "fp32"


def speed_up(backbone: Any, precision: Precision) -> Any:
    """Only training steps get mixed precision. Validation stays in fp32, and the checkpoints keep their keys."""

    def forward(self: nn.Module, images: Tensor) -> Tensor:
        with autocast(images.device, torch.bfloat16 if precision == "bf16" and self.training else torch.float32):
            return type(self).forward(self, images.contiguous(memory_format=torch.channels_last)).float()

    backbone.forward = MethodType(forward, backbone)  # a method, so that a copy of the backbone calls its own weights
    return backbone.to(memory_format=torch.channels_last)
