"""A domain's images as a model's inputs: clean, weakly or strongly augmented."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Generator, Tensor

from tcpl_plugin.data.augment import AugmentOptions, strong_view, weak_view
from tcpl_plugin.data.images import Preprocessing, decode

RESIDENT_BYTES = 4 * 2**30


class Views(Protocol):
    """Inputs on the training device for host-side image indices. Views know no labels."""

    def __len__(self) -> int: ...

    def clean(self, indices: Tensor) -> Tensor: ...

    def weak(self, indices: Tensor, generator: Generator) -> Tensor: ...

    def strong(self, indices: Tensor, generator: Generator, member: int | None = None) -> Tensor:
        """`member` numbers the views of a committee, which must differ from each other."""


class ImageViews:
    """Views made from pixels. A domain of up to `resident_bytes` is decoded once and kept on the device."""

    def __init__(
        self,
        paths: Sequence[Path],
        preprocessing: Preprocessing,
        augment: AugmentOptions,
        device: torch.device,
        resident_bytes: int = RESIDENT_BYTES,
    ) -> None:
        self.paths, self.preprocessing, self.augment, self.device = paths, preprocessing, augment, device
        fits = len(paths) * 3 * preprocessing.resize**2 <= resident_bytes
        self._resident = self._decode(paths) if fits else None

    def __len__(self) -> int:
        return len(self.paths)

    def pixels(self, indices: Tensor) -> Tensor:
        if self._resident is not None:
            return self._resident[indices.to(self.device, non_blocking=True)]
        return self._decode([self.paths[index] for index in indices.tolist()])

    def _decode(self, paths: Sequence[Path]) -> Tensor:
        return decode(paths, self.preprocessing.resize, self.preprocessing.interpolation).to(self.device)

    def clean(self, indices: Tensor) -> Tensor:
        return self.preprocessing.normalise(self.preprocessing.centre(self.pixels(indices)))

    def weak(self, indices: Tensor, generator: Generator) -> Tensor:
        views = weak_view(self.pixels(indices), self.preprocessing.size, self.augment, generator)
        return self.preprocessing.normalise(views)

    def strong(self, indices: Tensor, generator: Generator, member: int | None = None) -> Tensor:
        views = strong_view(self.pixels(indices), self.preprocessing.size, self.augment, generator)
        return self.preprocessing.normalise(views)


def index_batches(count: int, batch_size: int) -> Iterator[Tensor]:
    yield from torch.arange(count).split(batch_size)
