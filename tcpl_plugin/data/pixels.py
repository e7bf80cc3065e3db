"""A domain's decoded images: all on the device if they fit, and otherwise streamed through a bounded cache."""

from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tcpl_plugin.data.images import Preprocessing, decode
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.transfer import send

# Whatever the budget, there is room for the batch in use and for those that are being fetched.
BATCHES_IN_FLIGHT = 8


class ResidentPixels:
    def __init__(self, paths: Sequence[Path], preprocessing: Preprocessing, device: torch.device) -> None:
        self._pixels = torch.empty(len(paths), *[preprocessing.side] * 2, 3, dtype=torch.uint8, device=device)
        with ThreadPoolExecutor(ranks.cores()) as pool:
            for index, image in enumerate(pool.map(lambda path: decode(path, preprocessing), paths)):
                self._pixels[index] = torch.from_numpy(image)

    def prefetch(self, indices: Tensor) -> None:
        """All are at hand."""

    def __getitem__(self, indices: Tensor) -> Tensor:
        return self._pixels[send(indices, self._pixels.device)].permute(0, 3, 1, 2)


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
    capacity = int(memory_gib * 2**30 / (3 * preprocessing.side**2))
    if len(paths) <= capacity:
        return ResidentPixels(paths, preprocessing, device)
    return StreamedPixels(paths, preprocessing, device, capacity)
