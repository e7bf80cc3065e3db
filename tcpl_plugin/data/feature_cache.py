"""A frozen backbone's features, computed once for each image and kept on disk.

What is stored for an image depends on no other image, so a run is the same whichever sets filled the cache.
"""

import logging
import math
import random
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial

import numpy as np
import torch
from torch import Generator, Tensor

from tcpl_plugin.data.cache import RowStore, size_in_words
from tcpl_plugin.data.scaling import Scale
from tcpl_plugin.data.views import ImageViews, gathered
from tcpl_plugin.utils.devices import autocast, repeatable
from tcpl_plugin.utils.features import Encoded, Features, send
from tcpl_plugin.utils.files import FullDiskError, cache_folder
from tcpl_plugin.utils.progress import progress_bar
from tcpl_plugin.utils.sampling import generator_for

logger = logging.getLogger(__name__)

# Part of every key: raise it when decoding or an augmentation changes a view, or a batch's size its rounding.
CACHE_FORMAT = 4
# Images that are written together, and so the most that an interruption loses.
ENCODING_BATCH = 16
# A CPU rearranges the weights for each batch, but it also pays in full for a batch's padding.
CPU_BATCH = 8


@dataclass(frozen=True)
class Encoder:
    encode: Callable[[Tensor], Features]
    weights: str
    """A digest of all that `encode` depends on."""
    shape: tuple[int, int, int]
    """(D, H, W) of its maps."""
    device: torch.device
    dtype: torch.dtype = torch.float32
    pooled_output: bool = True
    """Off, the mean of the maps is read in place of the pooled vector. Both are stored."""

    @property
    def columns(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of what is stored for an image."""
        width, *grid = self.shape
        vector = (width,), torch.float32
        return {"maps": ((*grid, width), torch.float16), "pooled": vector, "mean": vector}

    @property
    def bytes_per_image(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.columns.values())

    @torch.no_grad()
    @repeatable()
    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        """Kernels round differently at each batch size, so a device has only one."""
        size = CPU_BATCH if self.device.type == "cpu" else ENCODING_BATCH
        padded = torch.cat([images, *[images[:1]] * (-len(images) % size)])
        with autocast(self.device, self.dtype):
            parts = [self.encode(part.clone(memory_format=torch.channels_last)) for part in padded.split(size)]
        maps, pooled = (torch.cat(column)[: len(images)] for column in zip(*parts, strict=True))
        maps = maps.permute(0, 2, 3, 1).half().contiguous().cpu()
        return {"maps": maps, "pooled": pooled.cpu(), "mean": torch.stack([one.float().mean((0, 1)) for one in maps])}


def row_name(digest: str, scale: Scale) -> str:
    """A deep image is another picture on another scale."""
    if scale.plain:
        return f"{digest} plain"
    return f"{digest} {scale.integers} {scale.floats}" if scale.integers or scale.floats else digest


class EncodedView:
    """The clean view of each image, or its strong view number `member`."""

    def __init__(self, images: ImageViews, digests: Sequence[str], encoder: Encoder, member: int | None = None) -> None:
        self.images, self.digests, self.encoder, self._member = images, digests, encoder, member
        view = None if member is None else [images.augment.model_dump(), member]
        how = images.preprocessing
        steps = {field.name: getattr(how, field.name) for field in fields(how) if field.name != "scale"}
        self.key = [CACHE_FORMAT, encoder.weights, encoder.shape, str(encoder.dtype), steps, view]
        self.rows = [row_name(digest, how.scale.of(path)) for digest, path in zip(digests, images.paths, strict=True)]
        self.store = RowStore(self.key, encoder.columns)
        self._found_damage = False

    def __call__(self, indices: Tensor) -> Features:
        maps = send(self._read("maps", indices.tolist()), self.encoder.device)
        return Features(maps.float().permute(0, 3, 1, 2), send(self.pooled(indices), self.encoder.device))

    def pooled(self, indices: Tensor) -> Tensor:
        return self._read("pooled" if self.encoder.pooled_output else "mean", indices.tolist())

    def missing(self, indices: Sequence[int]) -> list[int]:
        present = self.store.present(self.rows[index] for index in indices)
        return [index for index in indices if self.rows[index] not in present]

    def encode(self, indices: Sequence[int]) -> dict[str, Tensor]:
        """Compute these images' rows, and store them."""
        self.images.prefetch(torch.tensor(indices))
        rows = self.encoder(torch.cat([self._input(index) for index in indices]))
        values = {name: [row.numpy().tobytes() for row in column] for name, column in rows.items()}
        self.store.write([self.rows[index] for index in indices], values)
        return rows

    def _input(self, index: int) -> Tensor:
        if self._member is None:
            return self.images.clean(torch.tensor([index]))
        generator = generator_for(self._member, self.digests[index])
        return self.images.strong(torch.tensor([index]), generator)

    def _read(self, column: str, indices: list[int]) -> Tensor:
        shape, dtype = self.encoder.columns[column]
        pinned = self.encoder.device.type == "cuda" and column == "maps"
        rows = torch.empty(len(indices), *shape, dtype=dtype, pin_memory=pinned)
        unsound = []
        stored = self.store.read(column, {self.rows[index] for index in indices})
        for position, (index, row) in enumerate(zip(indices, rows.numpy(), strict=True)):
            value = stored.get(self.rows[index])
            if value:
                row[:] = np.frombuffer(value, row.dtype).reshape(shape)
            else:
                unsound.append(position)
        if unsound and not self._found_damage:
            self._found_damage = True
            logger.warning("Some features in %s are damaged or gone, and are computed again.", cache_folder())
        for positions in _in_batches(unsound):
            rows[positions] = self.encode([indices[position] for position in positions])[column]
        return rows


def fill(views: Sequence[EncodedView]) -> None:
    """Encode the images that these views lack. Other processes may be doing the same."""
    work, planned, size = [], set[tuple[str, str]](), 0
    for view in views:
        key = str(view.key)
        new = {view.rows[index]: index for index in view.missing(range(len(view.rows)))}
        indices = [index for digest, index in new.items() if (key, digest) not in planned]
        planned |= {(key, digest) for digest in new}
        size += len(indices) * view.encoder.bytes_per_image
        work += [(view, batch) for batch in _in_batches(indices)]
    if not work:
        return
    _check_room(len(planned), size)
    random.Random().shuffle(work)  # so that processes share the work without agreeing on it
    with progress_bar("encoding", len(planned)) as advance:
        for number, (view, batch) in enumerate(work):
            for coming, its_batch in work[number : number + 2]:
                coming.images.prefetch(torch.tensor(coming.missing(its_batch), dtype=torch.long))
            indices = view.missing(batch)
            if indices:
                view.encode(indices)
            advance(len(batch))


def _in_batches(indices: list[int]) -> list[list[int]]:
    return [indices[start : start + ENCODING_BATCH] for start in range(0, len(indices), ENCODING_BATCH)]


def _check_room(count: int, size: int) -> None:
    folder = cache_folder()
    existing = next(path for path in [folder, *folder.absolute().parents] if path.exists())
    free = shutil.disk_usage(existing).free
    if size > free:
        raise FullDiskError(
            f"Caching {count:,} views of these images needs {size_in_words(size)} in {folder}, which has "
            f"{size_in_words(free)} free. Make room (`tcpl cache --clear` empties the cache), set TCPL_CACHE to a "
            "folder on a larger disk, or lower --image-size."
        )


class CachedViews:
    """The weak view is the clean one. An image's strong views are fixed, so that all runs share them.

    Args:
        stored: The clean view, and then the strong ones.
        only_pooled: Hold the pooled vectors in memory, give each as a map of one cell, and read no maps.
    """

    def __init__(self, stored: Sequence[EncodedView], only_pooled: bool = False) -> None:
        self._stored, self._only_pooled, self.device = stored, only_pooled, stored[0].encoder.device
        self._views: Sequence[Callable[[Tensor], Features]] = stored
        if only_pooled:
            self._views = [partial(self._as_one_cell, view.pooled(torch.arange(len(self)))) for view in stored]

    def __len__(self) -> int:
        return len(self._stored[0].rows)

    def pooled(self) -> "CachedViews":
        return self if self._only_pooled else CachedViews(self._stored, only_pooled=True)

    def prefetch(self, indices: Tensor) -> None:
        """The operating system keeps the files in memory as far as they fit."""

    def clean(self, indices: Tensor) -> Features:
        return self._views[0](indices)

    def weak(self, indices: Tensor, generator: Generator) -> Features:
        return self.clean(indices)

    def strong(self, indices: Tensor, generator: Generator, member: int | None = None) -> Encoded:
        if member is not None:
            return self._views[1 + member](indices)
        members = torch.randint(len(self._views) - 1, indices.shape, generator=generator)
        return gathered(members, lambda number, places: self._views[1 + number](indices[places]))

    def _as_one_cell(self, vectors: Tensor, indices: Tensor) -> Features:
        rows = send(vectors[indices], self.device)
        return Features(rows[:, :, None, None], rows)
