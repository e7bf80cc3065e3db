"""A domain's images as a model's inputs: decoded once, then clean, weakly or strongly augmented."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Generator, Tensor

from tcpl_plugin.data.images import Preprocessing, decode
from tcpl_plugin.nn.augment import AugmentOptions
from tcpl_plugin.nn.fixmatch import rand_augment, warp
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.devices import free_memory
from tcpl_plugin.utils.features import Encoded, Features, as_grey, concatenated, send
from tcpl_plugin.utils.progress import progress_bar

# Whatever the budget, there is room for the batch in use and for those that are being fetched.
BATCHES_IN_FLIGHT = 8
DECODING_BATCH, SMALL_SIDE = 16, 32
SHARE_OF_FREE_MEMORY = 0.2
"""The most of a GPU's free memory that one domain takes. The step's activations are not yet allocated by then."""

CROP_TRIES = 10

MEMORY_GIB = 4
PASS_BATCH = 32


class ResidentPixels:
    """All images are decoded when the first is asked for. Their room is taken at once, so the next domain sees it."""

    def __init__(self, paths: Sequence[Path], preprocessing: Preprocessing, device: torch.device) -> None:
        side = preprocessing.side
        self._pixels = torch.empty(len(paths), side, side, 3, dtype=torch.uint8, device=device)
        self._undecoded, self._preprocessing = paths, preprocessing

    def prefetch(self, indices: Tensor) -> None:
        """All are decoded together."""

    def __getitem__(self, indices: Tensor) -> Tensor:
        if self._undecoded:
            self._decode(self._undecoded)
            self._undecoded = []
        return self._pixels[send(indices, self._pixels.device)].permute(0, 3, 1, 2)

    def _decode(self, paths: Sequence[Path]) -> None:
        def fill(start: int) -> int:
            images = [decode(path, self._preprocessing) for path in paths[start : start + DECODING_BATCH]]
            self._pixels[start : start + len(images)] = torch.from_numpy(np.stack(images))
            return len(images)

        # Small images are mostly Python's work, and threads would only fight over its lock.
        pool = ThreadPoolExecutor(ranks.cores() if self._preprocessing.side > SMALL_SIDE else 1)
        try:
            with progress_bar("decoding", len(paths)) as advance:
                for count in pool.map(fill, range(0, len(paths), DECODING_BATCH)):
                    advance(count)
        finally:
            pool.shutdown(cancel_futures=True)


class StreamedPixels:
    """Threads decode ahead, and the `capacity` images last asked for are kept in main memory."""

    def __init__(
        self, paths: Sequence[Path], preprocessing: Preprocessing, device: torch.device, capacity: int
    ) -> None:
        self._paths, self._preprocessing, self._device, self._capacity = paths, preprocessing, device, capacity
        self._pool = ThreadPoolExecutor(ranks.cores())
        self._kept: OrderedDict[int, Future[np.ndarray]] = OrderedDict()

    def prefetch(self, indices: Tensor) -> None:
        self._capacity = max(self._capacity, BATCHES_IN_FLIGHT * len(indices))
        for index in indices.tolist():
            if index not in self._kept:
                self._kept[index] = self._pool.submit(decode, self._paths[index], self._preprocessing)
            self._kept.move_to_end(index)
        while len(self._kept) > self._capacity:
            self._kept.popitem(last=False)

    def __getitem__(self, indices: Tensor) -> Tensor:
        self.prefetch(indices)
        images = [self._kept[index].result() for index in indices.tolist()]
        batch = torch.empty(len(images), *images[0].shape, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        np.stack(images, out=batch.numpy())
        return send(batch, self._device).permute(0, 3, 1, 2)


def open_pixels(
    paths: Sequence[Path], preprocessing: Preprocessing, device: torch.device, memory_gib: float
) -> ResidentPixels | StreamedPixels:
    """Either gives uint8 (B, 3, side, side) on the device for indices on the CPU."""
    image_bytes = 3 * preprocessing.side**2
    capacity = int(memory_gib * 2**30 / image_bytes)
    is_resident = len(paths) <= capacity
    if is_resident and device.type != "cpu":
        is_resident = len(paths) * image_bytes <= SHARE_OF_FREE_MEMORY * free_memory(device)
    if is_resident:
        return ResidentPixels(paths, preprocessing, device)
    return StreamedPixels(paths, preprocessing, device, capacity)


def weak_view(pixels: Tensor, size: int, options: AugmentOptions, generator: Generator) -> Tensor:
    """A random crop and flip of each image: from uint8 (B, C, S, S) to uint8 (B, C, size, size)."""
    across, down, mirror = torch.rand(3, len(pixels), generator=generator)
    mirrored, side = (mirror < 0.5) & options.flip, pixels.shape[-1]
    if options.crop == "centre" and (side - size) % 2 == 0:  # whole pixels, which need no resampling
        margin = (side - size) // 2
        views = pixels[..., margin : margin + size, margin : margin + size]
        if not options.flip:
            return views
        return torch.where(send(mirrored, views.device)[:, None, None, None], views.flip(3), views)
    if options.crop == "resized":
        width, height = _crop_sides(len(pixels), options, generator)
    else:
        width = height = torch.full_like(across, size / side)
    if options.crop == "random" and side > size:  # at whole pixels, or every view would be blurred
        across, down = (((side - size + 1) * place).floor() / (side - size) for place in (across, down))
    matrices = torch.zeros(len(pixels), 2, 3)
    matrices[:, 0, 0] = torch.where(mirrored, -width, width)
    matrices[:, 1, 1] = height
    if options.crop != "centre":
        matrices[:, 0, 2] = (2 * across - 1) * (1 - width)
        matrices[:, 1, 2] = (2 * down - 1) * (1 - height)
    return warp(pixels, send(matrices, pixels.device), size, padding="border")


def _crop_sides(count: int, options: AugmentOptions, generator: Generator) -> tuple[Tensor, Tensor]:
    """Widths and heights as torchvision's RandomResizedCrop draws them: the first of ten tries that fits."""
    area, aspect = torch.rand(2, count, CROP_TRIES, generator=generator)
    area = options.min_area + area * (options.max_area - options.min_area)
    narrowest, widest = options.aspect
    aspect = narrowest * (widest / narrowest) ** aspect
    width, height = (area * aspect).sqrt(), (area / aspect).sqrt()
    fits = (width <= 1) & (height <= 1)
    first = fits.int().argmax(1, keepdim=True)
    width = torch.where(fits.any(1), width.gather(1, first)[:, 0], min(1, widest))
    height = torch.where(fits.any(1), height.gather(1, first)[:, 0], min(1, 1 / narrowest))
    return width, height


def strong_view(pixels: Tensor, size: int, options: AugmentOptions, generator: Generator) -> Tensor:
    """A weak view, then RandAugment and Cutout, as in FixMatch (Sohn et al., 2020)."""
    return rand_augment(weak_view(pixels, size, options, generator), options, generator)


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


class JoinedViews:
    """Each part keeps its own pixel scale. Images are counted through the parts in order."""

    def __init__(self, parts: Sequence[Views]) -> None:
        self._parts = parts
        self._starts = torch.tensor([0, *accumulate(map(len, parts))])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def prefetch(self, indices: Tensor) -> None:
        for part, start in zip(self._parts, self._starts, strict=False):
            part.prefetch(indices[(indices >= start) & (indices < start + len(part))] - start)

    def pooled(self) -> "JoinedViews":
        return JoinedViews([part.pooled() for part in self._parts])

    def clean(self, indices: Tensor) -> Encoded:
        return self._gather(indices, lambda part, own: part.clean(own))

    def weak(self, indices: Tensor, generator: Generator) -> Encoded:
        return self._gather(indices, lambda part, own: part.weak(own, generator))

    def strong(self, indices: Tensor, generator: Generator, member: int | None = None) -> Encoded:
        return self._gather(indices, lambda part, own: part.strong(own, generator, member))

    def _gather(self, indices: Tensor, view: Callable[[Views, Tensor], Encoded]) -> Encoded:
        owners = torch.bucketize(indices, self._starts, right=True) - 1
        return gathered(owners, lambda n, places: view(self._parts[n], indices[places] - self._starts[n]))
