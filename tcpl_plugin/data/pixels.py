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
from tcpl_plugin.utils.devices import free_memory
from tcpl_plugin.utils.progress import progress_bar
from tcpl_plugin.utils.transfer import send

# Whatever the budget, there is room for the batch in use and for those that are being fetched.
BATCHES_IN_FLIGHT = 8
DECODING_BATCH, SMALL_SIDE = 16, 32
SHARE_OF_FREE_MEMORY = 0.2
"""The most of a GPU's free memory that one domain takes. The step's activations are not yet allocated by then."""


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
