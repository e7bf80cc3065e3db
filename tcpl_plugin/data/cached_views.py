"""Views of a domain that are features already."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Generator, Tensor

from tcpl_plugin.data.feature_cache import EncodedView
from tcpl_plugin.data.views import gathered
from tcpl_plugin.utils.features import Encoded, Features
from tcpl_plugin.utils.transfer import send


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
