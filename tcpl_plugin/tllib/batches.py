"""An endless iterator that knows which images are in the batch it has just given out."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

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


class IndexedBatches:
    """Stands in for tllib's `ForeverDataIterator`, and gives the same batches."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            raise TcplError("Evidence points to images by their index, so the loader must batch an indexed Dataset.")
        loader = with_a_full_batch(loader)
        self.dataset = loader.dataset
        copied = ["batch_sampler", "num_workers", "pin_memory", "worker_init_fn", "generator"]
        copied += ["multiprocessing_context", "prefetch_factor", "persistent_workers"]
        settings = {name: getattr(loader, name) for name in copied}
        self._loader = DataLoader(_Numbered(self.dataset), collate_fn=partial(_collate, loader.collate_fn), **settings)
        self._batches = iter(self._loader)
        self.latest: tuple[Tensor, Tensor, Tensor] | None = None
        """The images, labels and indices that were last given out."""

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[Any]]:
        return self

    def __next__(self) -> list[Any]:
        if (numbered := next(self._batches, None)) is None:
            self._batches = iter(self._loader)
            numbered = next(self._batches)
        batch, indices = numbered
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise TcplError("A source batch must be a list or a tuple that begins with the images and their labels.")
        if not isinstance(batch[0], Tensor):
            raise TcplError("The source loader gives several views of each image, which our classifiers do not take.")
        self.latest = batch[0], batch[1], indices
        return list(batch)
