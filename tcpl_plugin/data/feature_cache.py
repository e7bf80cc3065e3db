"""A frozen backbone's feature maps for one domain, computed once and kept on disk."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch
from filelock import FileLock
from torch import Generator, Tensor, nn

from tcpl_plugin.data.augment import AugmentOptions
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.views import ImageViews, batches
from tcpl_plugin.devices import without_tf32
from tcpl_plugin.files import cache_file, replacing

# Part of every key: raise it when decoding or an augmentation changes what a view looks like.
CACHE_FORMAT = 1
ENCODING_BATCH = 16

Transform = Callable[[Tensor], Tensor]


class CachedViews:
    """Views that are already feature maps. Each view of a domain is one fp16 array (N, H, W, D), mapped from disk.

    The weak view is the clean one. Strong views are drawn from a fixed seed, so that all runs share them.
    """

    def __init__(self, clean: np.ndarray, strong: Sequence[np.ndarray], device: torch.device) -> None:
        self._clean, self._strong, self.device = clean, strong, device

    def __len__(self) -> int:
        return len(self._clean)

    def pooled(self) -> "CachedViews":
        """The same views as maps of one cell, held in memory: all that a head which only averages needs."""

        def averaged(maps: np.ndarray) -> np.ndarray:
            starts = range(0, len(maps), ENCODING_BATCH)
            parts = (torch.tensor(maps[start : start + ENCODING_BATCH]).float() for start in starts)
            return np.concatenate([part.mean((1, 2), keepdim=True).numpy() for part in parts])

        return CachedViews(averaged(self._clean), [averaged(maps) for maps in self._strong], self.device)

    def prefetch(self, indices: Tensor) -> None:
        """The operating system keeps the mapped files in memory as far as they fit."""

    def clean(self, indices: Tensor) -> Tensor:
        return self._to_maps(self._clean[indices.numpy()])

    def weak(self, indices: Tensor, generator: Generator) -> Tensor:
        return self.clean(indices)

    def strong(self, indices: Tensor, generator: Generator, member: int | None = None) -> Tensor:
        if member is not None:
            return self._to_maps(self._strong[member][indices.numpy()])
        members = torch.randint(len(self._strong), indices.shape, generator=generator).tolist()
        return self._to_maps(np.stack([self._strong[m][i] for m, i in zip(members, indices.tolist(), strict=True)]))

    def _to_maps(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(rows).to(self.device, non_blocking=True).float().permute(0, 3, 1, 2)


def cached_views(
    paths: Sequence[Path],
    digests: Sequence[str],
    backbone: nn.Module,
    weights: str,
    preprocessing: Preprocessing,
    augment: AugmentOptions,
    strong_views: int,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> CachedViews:
    """Open the maps that belong to these image contents, weights and transform, computing those that are missing."""
    images = ImageViews(paths, preprocessing, augment, device, memory_gib=0)
    identity = [CACHE_FORMAT, list(digests), weights, asdict(preprocessing), str(dtype)]

    def encoder(inputs: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype) if dtype != torch.float32 else nullcontext():
            return backbone.eval()(inputs)

    def maps(title: str, key: list[object], view: Transform) -> np.ndarray:
        file = cache_file(key, ".npy")
        if not _is_whole(file):  # a whole file needs no lock, so the cache may be read-only
            file.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(file.with_suffix(".lock")):
                if not _is_whole(file):
                    _encode(title, images, view, encoder, file)
        return np.load(file, mmap_mode="r")

    def strong_maps(member: int) -> np.ndarray:
        generator = Generator().manual_seed(member)
        key = [*identity, augment.model_dump(), member]
        return maps(f"caching strong view {member + 1}", key, lambda indices: images.strong(indices, generator))

    clean = maps("caching clean view", identity, images.clean)
    return CachedViews(clean, [strong_maps(member) for member in range(strong_views)], device)


def _is_whole(file: Path) -> bool:
    """The array is followed by its CRC-32."""
    try:
        maps = np.load(file, mmap_mode="r")
    except (FileNotFoundError, ValueError, EOFError, TokenError):
        return False
    with file.open("rb") as stream:
        stream.seek(maps.offset)
        checksum = 0
        for row in maps:
            checksum = zlib.crc32(stream.read(row.nbytes), checksum)
        return stream.read() == checksum.to_bytes(4)


@torch.no_grad()
@without_tf32()
def _encode(title: str, images: ImageViews, view: Transform, encoder: Transform, file: Path) -> None:
    checksum = 0
    with replacing(file) as partial, partial.open("wb") as stream:
        for indices in batches(title, images, size=ENCODING_BATCH):
            rows = encoder(view(indices)).permute(0, 2, 3, 1).half().contiguous().cpu().numpy()
            if stream.tell() == 0:
                header = {"descr": rows.dtype.str, "fortran_order": False, "shape": (len(images), *rows.shape[1:])}
                np.lib.format.write_array_header_1_0(stream, header)
            stream.write(rows.data)
            checksum = zlib.crc32(rows.data, checksum)
        stream.write(checksum.to_bytes(4))
