"""An endless source iterator that knows which images are in the batch it has just given out."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from tcpl_plugin.errors import TcplError
from tcpl_plugin.host.compatibility import with_a_full_batch


class _Numbered(Dataset[tuple[Any, ...]]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return (*self.dataset[index], index)


class SourceBatches:
    """Stands in for tllib's `ForeverDataIterator`, and gives the same batches."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        loader = with_a_full_batch(loader)
        self.dataset = loader.dataset
        copied: tuple[str, ...] = (
            "batch_sampler",
            "num_workers",
            "collate_fn",
            "pin_memory",
            "worker_init_fn",
            "generator",
        )
        copied += ("multiprocessing_context", "prefetch_factor", "persistent_workers")
        self._loader = DataLoader(_Numbered(loader.dataset), **{name: getattr(loader, name) for name in copied})
        self._batches = iter(self._loader)
        self._untaken: tuple[Tensor, Tensor, Tensor] | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[Any]]:
        return self

    def __next__(self) -> list[Any]:
        if (numbered := next(self._batches, None)) is None:
            self._batches = iter(self._loader)
            numbered = next(self._batches)
        *batch, indices = numbered
        if not isinstance(batch[0], Tensor):
            raise TcplError("The source loader gives several views of each image, which our classifiers do not take.")
        self._untaken = batch[0], batch[1], indices
        return batch

    def take(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """The latest batch's images, labels and indices, once."""
        untaken, self._untaken = self._untaken, None
        return untaken
