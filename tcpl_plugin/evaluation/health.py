"""What is wrong with a target's images, whatever their classes: near-copies, blank or noisy frames, and outliers."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.data.cache import RowStore
from tcpl_plugin.data.decoding import Item
from tcpl_plugin.data.feature_cache import row_name
from tcpl_plugin.data.images import open_image
from tcpl_plugin.data.inspection import file_digest
from tcpl_plugin.data.scaling import Scale
from tcpl_plugin.labelers.graph import nearest
from tcpl_plugin.utils import ranks

COPY_DISTANCE = 0.03
"""Between two near-copies' features, as a share of the usual distance between two images."""
COPY_CORRELATION = 0.8
"""Between their thumbnails. Fine-tuning can bring a whole class's features together."""
ROUNDING = 1e-5
COPIES_LINKED = 8
SIDE, THUMBNAIL_SIDE = 64, 12
BLANK_RANGE = 8
"""Grey levels between the darkest and the brightest part of a blank frame."""
NOISE_CORRELATION, NOISE_REACH = 0.15, 2
"""In noise, no pixel correlates this much, either way, with one that is so many pixels off."""
OUTLIERS_SHOWN = 12
LOOKS_VERSION = 1
"""Part of the cache's key: raise it when `_look` changes."""

MOST_GROUPS = 12
LEAST_MEAN_SIZE = 4
SILHOUETTE_SAMPLE = 1000


class Health(NamedTuple):
    """Rows of the target."""

    near_copies: list[list[int]]
    """Groups, the largest first."""
    blank: list[int]
    noisy: list[int]
    unlike_source: list[int]
    """Of the other images, those least like any of the source's, the least first."""


def examine(paths: Sequence[Path], scale: Scale, target: Tensor, source: Tensor | None) -> Health:
    """`target` (T, D) holds the pooled features of `paths`, and `source` (S, D) those of source images."""
    faults, thumbnails = zip(*_looks(paths, scale), strict=True)
    blank, noisy, sound = (
        [row for row, fault in enumerate(faults) if fault == kind] for kind in ("blank", "noise", "")
    )
    if not sound:
        return Health([], blank, noisy, [])
    groups: dict[int, list[int]] = {}
    found = copy_groups(target[sound], thumbnails=torch.from_numpy(np.stack(thumbnails))[sound])
    for row, group in zip(sound, found.tolist(), strict=True):
        groups.setdefault(group, []).append(row)
    copies = sorted((rows for rows in groups.values() if len(rows) > 1), key=len, reverse=True)
    if source is None:
        return Health(copies, blank, noisy, [])
    firsts = torch.tensor([rows[0] for rows in groups.values()])
    likeness = nearest(F.normalize(target[firsts], dim=1), F.normalize(source, dim=1), 1)[0][:, 0]
    return Health(copies, blank, noisy, firsts[likeness.argsort(stable=True)[:OUTLIERS_SHOWN]].tolist())


def copy_groups(pooled: Tensor, variance: float | None = None, thumbnails: Tensor | None = None) -> np.ndarray:
    """(N,). A number for each image, which its near-copies share.

    Args:
        pooled: Features (N, D).
        variance: Of unit features of different images. By default, that of these.
        thumbnails: Centred unit vectors (N, P) of pixels, which must agree too.
    """
    unit = F.normalize(pooled, dim=1)
    similarity, others = nearest(unit, unit, COPIES_LINKED)
    variance = float(unit.var(0, correction=0).sum()) if variance is None else variance
    linked = 1 - similarity < COPY_DISTANCE * variance + ROUNDING
    if thumbnails is not None:
        linked &= torch.stack([(thumbnails * thumbnails[column]).sum(1) for column in others.T], 1) > COPY_CORRELATION
    return _connected_components(len(unit), linked.nonzero()[:, 0].tolist(), others[linked].tolist())


def _connected_components(size: int, starts: list[int], ends: list[int]) -> np.ndarray:
    """By union-find, numbered in the order of their first nodes. scipy takes longer to import than this to run."""
    parents = list(range(size))

    def root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for start, end in zip(starts, ends, strict=True):
        low, high = sorted((root(start), root(end)))
        parents[high] = low
    return np.unique([root(node) for node in range(size)], return_inverse=True)[1]


def _looks(paths: Sequence[Path], scale: Scale) -> list[tuple[str, np.ndarray]]:
    """Each image's fault and thumbnail. Those of files are cached, or a cached run would decode its whole target."""

    def look(rows: Iterable[int]) -> list[tuple[str, np.ndarray]]:
        with ThreadPoolExecutor(ranks.cores()) as pool:
            return list(pool.map(lambda row: _look(open_image(paths[row], scale, _small)), rows))

    def packed(rows: list[int]) -> list[bytes]:
        return [f"{fault}:".encode() + thumbnail.tobytes() for fault, thumbnail in look(rows)]

    if any(isinstance(path, Item) for path in paths):
        return look(range(len(paths)))
    keys = [row_name(file_digest(path), scale.of(path)) for path in paths]
    stored = RowStore(["health", LOOKS_VERSION], ["looks"]).read_or_compute(keys, packed)
    pairs = (value.split(b":", 1) for value in stored)
    return [(fault.decode(), np.frombuffer(thumbnail, np.float32)) for fault, thumbnail in pairs]


def _small(image: Image.Image) -> Image.Image:
    return image.resize((min(SIDE, image.width), min(SIDE, image.height)), Image.Resampling.BOX)


def _look(image: Image.Image) -> tuple[str, np.ndarray]:
    thumbnail = np.asarray(image.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BOX), dtype=np.float32)
    centred = (thumbnail - thumbnail.mean((0, 1))).ravel()
    return _fault(image), centred / (np.linalg.norm(centred) + np.float32(1e-6))


def _fault(image: Image.Image) -> str:
    pixels = np.asarray(image, dtype=np.float32)
    centred = pixels - pixels.mean((0, 1))
    if np.ptp(pixels, axis=(0, 1)).max() <= BLANK_RANGE:
        return "blank"
    # Stripes that are about as fine as the pixels are alike only at a distance, or opposite at the next pixel.
    shifts = np.mgrid[: NOISE_REACH + 1, -NOISE_REACH : NOISE_REACH + 1].reshape(2, -1).T
    together = max(abs(np.vdot(centred, np.roll(centred, shift, (0, 1)))) for shift in shifts if shift.any())
    return "noise" if together < NOISE_CORRELATION * np.square(centred).sum() else ""


def groups_of(features: Tensor) -> list[list[int]]:
    """The largest group first, and in each the most typical row first. The silhouette chooses how many there are."""
    # Slow to import, and few reports have such images.
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score

    points = F.normalize(features - features.mean(0), dim=1)
    counts = range(2, min(MOST_GROUPS, len(points.unique(dim=0)) // LEAST_MEAN_SIZE) + 1)
    splits = [torch.from_numpy(KMeans(count, n_init=2, random_state=0).fit_predict(points.numpy())) for count in counts]
    members = max(
        splits,
        key=lambda split: silhouette_score(points, split, sample_size=SILHOUETTE_SAMPLE, random_state=0),
        default=torch.zeros(len(points)),
    )
    groups = [(members == group).nonzero()[:, 0] for group in members.unique()]
    ordered = [rows[(points[rows] - points[rows].mean(0)).norm(dim=1).argsort()].tolist() for rows in groups]
    return sorted(ordered, key=len, reverse=True)
