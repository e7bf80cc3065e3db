"""Several domains' views as one."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Generator, Tensor

from tcpl_plugin.data.views import Views, gathered
from tcpl_plugin.utils.features import Encoded


class JoinedViews:
    """Each part keeps its own pixel scale. Images are counted through the parts in order."""

    def __init__(self, parts: Sequence[Views]) -> None:
        self._parts, self._starts = parts, torch.tensor([0, *accumulate(map(len, parts))])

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
