"""A domain's images as a model's inputs: clean, weakly or strongly augmented."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Generator, Tensor

from tcpl_plugin.data.crops import strong_view, weak_view
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.pixels import open_pixels
from tcpl_plugin.nn.augment import AugmentOptions
from tcpl_plugin.utils.features import Encoded, Features, as_grey, concatenated
from tcpl_plugin.utils.progress import progress_bar
from tcpl_plugin.utils.transfer import send

MEMORY_GIB = 4
PASS_BATCH = 32


class Views(Protocol):
    """Inputs on the training device for image indices on the CPU. Views know no labels."""

    def __len__(self) -> int: ...

    def prefetch(self, indices: Tensor) -> None:
        """Start reading these, which will be asked for soon."""

    def pooled(self) -> "Views":
        """These views, or quicker ones, for a reader of the pooled vector alone."""

    def clean(self, indices: Tensor) -> Encoded: ...

    def weak(self, indices: Tensor, generator: Generator) -> Encoded: ...

    def strong(self, indices: Tensor, generator: Generator, member: int | None = None) -> Encoded:
        """`member` numbers the views of a committee, which must differ from each other."""


class ImageViews:
    """Views made from pixels, of which up to `memory_gib` are kept decoded.

    Args:
        grey: Give one channel.
        decoded: Lets several views of the same files, in any order, share one copy of their pixels.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        preprocessing: Preprocessing,
        augment: AugmentOptions,
        device: torch.device,
        memory_gib: float = MEMORY_GIB,
        grey: bool = False,
        decoded: dict[Any, Any] | None = None,
    ) -> None:
        self.paths, self.preprocessing, self.augment, self.grey = paths, preprocessing, augment, grey
        self._rows = torch.arange(len(paths))
        if decoded is None:
            self.pixels = open_pixels(paths, preprocessing, device, memory_gib)
            return
        key = frozenset(paths), repr(preprocessing), device
        if key not in decoded:
            row_of = {path: row for row, path in enumerate(paths)}
            decoded[key] = open_pixels(paths, preprocessing, device, memory_gib), row_of
        self.pixels, row_of = decoded[key]
        self._rows = torch.tensor([row_of[path] for path in paths])

    def __len__(self) -> int:
        return len(self.paths)

    def prefetch(self, indices: Tensor) -> None:
        self.pixels.prefetch(self._rows[indices])

    def pooled(self) -> "ImageViews":
        return self

    def clean(self, indices: Tensor) -> Tensor:
        return self._inputs(self.preprocessing.centre(self.pixels[self._rows[indices]]))

    def weak(self, indices: Tensor, generator: Generator) -> Tensor:
        views = weak_view(self.pixels[self._rows[indices]], self.preprocessing.size, self.augment, generator)
        return self._inputs(views)

    def strong(self, indices: Tensor, generator: Generator, member: int | None = None) -> Tensor:
        views = strong_view(self.pixels[self._rows[indices]], self.preprocessing.size, self.augment, generator)
        return self._inputs(views)

    def _inputs(self, pixels: Tensor) -> Tensor:
        inputs = self.preprocessing.normalise(pixels)
        return as_grey(inputs) if self.grey else inputs


def gathered(owners: Tensor, view: Callable[[int, Tensor], Encoded]) -> Encoded:
    """One batch from several owners. `view` is given an owner's number and a mask of its places in the batch."""
    inputs = concatenated([view(owner, owners == owner) for owner in owners.unique().tolist()])
    order = owners.argsort(stable=True).argsort()
    if isinstance(inputs, Features):
        return Features(*(part[send(order, part.device)] for part in inputs))
    return inputs[send(order, inputs.device)]


def batches(title: str, views: Views, indices: Tensor | None = None, size: int = PASS_BATCH) -> Iterator[Tensor]:
    """One pass over `indices`, by default the whole domain, with a progress bar and the next batch on its way."""
    indices = torch.arange(len(views)) if indices is None else indices
    with progress_bar(title, len(indices)) as advance:
        for start in range(0, len(indices), size):
            batch = indices[start : start + size]
            views.prefetch(batch)
            views.prefetch(indices[start + size : start + 2 * size])
            yield batch
            advance(len(batch))
