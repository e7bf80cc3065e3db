"""Views of a domain that are features already."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Generator, Tensor

from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.transfer import send


class StoredView(Protocol):
    """One view of each image, in main memory."""

    def __len__(self) -> int: ...

    def maps(self, indices: Tensor) -> Tensor:
        """(B, H, W, D)."""

    def pooled(self, indices: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class _PooledView:
    vectors: Tensor

    def __len__(self) -> int:
        return len(self.vectors)

    def maps(self, indices: Tensor) -> Tensor:
        return self.vectors[indices, None, None]

    def pooled(self, indices: Tensor) -> Tensor:
        return self.vectors[indices]


class CachedViews:
    """The weak view is the clean one. An image's strong views are fixed, so that all runs share them."""

    def __init__(self, clean: StoredView, strong: Sequence[StoredView], device: torch.device) -> None:
        self._clean, self._strong, self.device = clean, strong, device

    def __len__(self) -> int:
        return len(self._clean)

    def pooled(self) -> "CachedViews":
        """The same views held in memory, each with its pooled vector as a map of one cell. It reads no maps."""
        clean, *strong = (_PooledView(view.pooled(torch.arange(len(self)))) for view in [self._clean, *self._strong])
        return CachedViews(clean, strong, self.device)

    def prefetch(self, indices: Tensor) -> None:
        """The operating system keeps the files in memory as far as they fit."""

    def clean(self, indices: Tensor) -> Features:
        return self._features([(self._clean, indices)])

    def weak(self, indices: Tensor, generator: Generator) -> Features:
        return self.clean(indices)

    def strong(self, indices: Tensor, generator: Generator, member: int | None = None) -> Features:
        if member is not None:
            return self._features([(self._strong[member], indices)])
        members = torch.randint(len(self._strong), indices.shape, generator=generator)
        parts = [(view, indices[members == number]) for number, view in enumerate(self._strong)]
        return self._features(parts, members.argsort(stable=True).argsort())

    def _features(self, parts: Sequence[tuple[StoredView, Tensor]], order: Tensor | None = None) -> Features:
        def joined(rows: list[Tensor]) -> Tensor:
            rows = [send(part, self.device) for part in rows]
            return rows[0] if order is None else torch.cat(rows)[send(order, self.device)]

        maps = joined([view.maps(indices) for view, indices in parts])
        return Features(maps.float().permute(0, 3, 1, 2), joined([view.pooled(indices) for view, indices in parts]))
