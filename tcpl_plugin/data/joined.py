"""Several domains' views as one."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Generator, Tensor

from tcpl_plugin.data.views import Views
from tcpl_plugin.utils.features import Encoded, Features, concatenated
from tcpl_plugin.utils.transfer import send


class JoinedViews:
    """Each part keeps its own pixel scale. Images are counted through the parts in order."""

    def __init__(self, parts: Sequence[Views]) -> None:
        self._parts, self._starts = parts, [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def prefetch(self, indices: Tensor) -> None:
        for part, own, _ in self._split(indices):
            part.prefetch(own)

    def pooled(self) -> "JoinedViews":
        return JoinedViews([part.pooled() for part in self._parts])

    def clean(self, indices: Tensor) -> Encoded:
        return self._gather(indices, lambda part, own: part.clean(own))

    def weak(self, indices: Tensor, generator: Generator) -> Encoded:
        return self._gather(indices, lambda part, own: part.weak(own, generator))

    def strong(self, indices: Tensor, generator: Generator, member: int | None = None) -> Encoded:
        return self._gather(indices, lambda part, own: part.strong(own, generator, member))

    def _split(self, indices: Tensor) -> list[tuple[Views, Tensor, Tensor]]:
        """Each part that is asked for, with its own indices and their positions."""
        found = []
        for part, start in zip(self._parts, self._starts, strict=False):
            if len(positions := ((indices >= start) & (indices < start + len(part))).nonzero()[:, 0]):
                found.append((part, indices[positions] - start, positions))
        return found

    def _gather(self, indices: Tensor, view: Callable[[Views, Tensor], Encoded]) -> Encoded:
        split = self._split(indices)
        inputs, order = (
            concatenated([view(part, own) for part, own, _ in split]),
            torch.cat([s[2] for s in split]).argsort(),
        )

        def reordered(rows: Tensor) -> Tensor:
            return rows[send(order, rows.device)]

        return Features(*map(reordered, inputs)) if isinstance(inputs, Features) else reordered(inputs)
