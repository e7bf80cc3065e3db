"""Endless iterators that know which images they have just given out, and `--fast`'s, which augment on the device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.utils.data.dataset
from torch import Tensor, nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
)

from tcpl_plugin.data.views import ImageViews
from tcpl_plugin.tllib.datasets import LoopDataset
from tcpl_plugin.tllib.transforms import augmentation_of, preprocessing_of, without_random_steps
from tcpl_plugin.utils.devices import Precision, autocast, choose_dtype
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.sampling import batch_at, generator_for

STEPS_FETCHED_AHEAD = 2


class _Numbered(Dataset[tuple[Any, ...]]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return self.dataset[index], index


def _collate(collate: Callable[[Any], Any], numbered: list[tuple[Any, int]]) -> tuple[Any, Tensor]:
    return collate([item for item, _ in numbered]), torch.tensor([index for _, index in numbered])


def _like(loader: DataLoader[Any], dataset: Any, **changes: Any) -> DataLoader[Any]:
    copied = ["batch_sampler", "collate_fn", "num_workers", "pin_memory", "worker_init_fn", "generator"]
    copied += ["multiprocessing_context", "prefetch_factor", "persistent_workers"]
    return DataLoader(dataset, **{name: getattr(loader, name) for name in copied} | changes)


def over_its_subset(loader: Any) -> Any:
    """A sampler's `indices` often split off validation images, which must not become evidence."""
    if not isinstance(getattr(loader, "sampler", None), SubsetRandomSampler) or not loader.batch_size:
        return loader
    subset = Subset(loader.dataset, [int(index) for index in loader.sampler.indices])
    sampler = RandomSampler(subset, generator=loader.sampler.generator)
    return _like(loader, subset, batch_sampler=BatchSampler(sampler, loader.batch_size, loader.drop_last))


class SampledBatch(NamedTuple):
    images: Tensor
    labels: Tensor
    indices: Tensor
    version: int
    """Torch's count of the changes made to `images` in place."""


class Batches:
    """Stands in for tllib's `ForeverDataIterator`."""

    dataset: Any
    latest: SampledBatch | None = None
    steps = 0
    """How many batches it has given."""

    def __iter__(self) -> Iterator[list[Any]]:
        return self

    def __next__(self) -> list[Any]:
        batch, indices = self._draw()
        self.latest = SampledBatch(batch[0], batch[1], indices, batch[0]._version)
        self.steps += 1
        return batch

    def _draw(self) -> tuple[list[Any], Tensor]:
        raise NotImplementedError


class IndexedBatches(Batches):
    """The batches of a DataLoader."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            raise TcplError("Evidence points to images by their index, so the loader must batch an indexed Dataset.")
        loader = with_a_full_batch(loader)
        self.dataset = loader.dataset
        self._loader = _like(loader, _Numbered(self.dataset), collate_fn=partial(_collate, loader.collate_fn))
        self._batches = iter(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def _draw(self) -> tuple[list[Any], Tensor]:
        numbered = next(self._batches, None)
        if numbered is None:
            self._batches = iter(self._loader)
            numbered = next(self._batches)
        batch, indices = numbered
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise TcplError("A source batch must be a list or a tuple that begins with the images and their labels.")
        if not isinstance(batch[0], Tensor):
            raise TcplError("The source loader gives several views of each image, which our classifiers do not take.")
        return list(batch), indices


def with_a_full_batch(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The loader itself, unless its domain is smaller than a batch: then one that repeats images to fill it."""
    if len(loader) or loader.batch_size is None:
        return loader
    sampler = RandomSampler(loader.dataset, num_samples=loader.batch_size)  # type: ignore[arg-type]
    return DataLoader(loader.dataset, loader.batch_size, sampler=sampler, collate_fn=loader.collate_fn)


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
        self.loader = loader
        self.dataset = loader.dataset
        self.role = role
        self.seed = torch.initial_seed() % 2**63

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
    _train_in(precision, backbone, lambda images: images.contiguous(memory_format=torch.channels_last))
    return backbone.to(memory_format=torch.channels_last)


def speed_up_discriminator(discriminator: nn.Module, precision: Precision) -> nn.Module:
    """CDAN's costs more than a small backbone. The last layer stays in fp32, since bf16 rounds a sigmoid to 1."""
    for layer in [layer for layer in discriminator.modules() if isinstance(layer, nn.Linear)][:-1]:
        _train_in(precision, layer, lambda features: features)
    return discriminator


def _train_in(precision: Precision, module: Any, prepare: Callable[[Tensor], Tensor]) -> None:
    def forward(self: nn.Module, inputs: Tensor) -> Tensor:
        with autocast(inputs.device, torch.bfloat16 if precision == "bf16" and self.training else torch.float32):
            return type(self).forward(self, prepare(inputs)).float()

    module.forward = MethodType(forward, module)  # a method, so that a copy of the module calls its own weights
