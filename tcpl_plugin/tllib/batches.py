"""Endless iterators that know which images are in the batch that they have just given out."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
)

from tcpl_plugin.tllib.compatibility import with_a_full_batch
from tcpl_plugin.utils.errors import TcplError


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


class Drawn(NamedTuple):
    images: Tensor
    labels: Tensor
    indices: Tensor
    version: int
    """Torch's count of the changes made to `images` in place."""


class Batches:
    """Stands in for tllib's `ForeverDataIterator`."""

    dataset: Any
    latest: Drawn | None = None
    steps = 0
    """How many batches it has given."""

    def __iter__(self) -> Iterator[list[Any]]:
        return self

    def __next__(self) -> list[Any]:
        batch, indices = self._draw()
        self.latest = Drawn(batch[0], batch[1], indices, batch[0]._version)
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
        if (numbered := next(self._batches, None)) is None:
            self._batches = iter(self._loader)
            numbered = next(self._batches)
        batch, indices = numbered
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise TcplError("A source batch must be a list or a tuple that begins with the images and their labels.")
        if not isinstance(batch[0], Tensor):
            raise TcplError("The source loader gives several views of each image, which our classifiers do not take.")
        return list(batch), indices
