"""The labelers by name."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.labelers.graph import Embedding, Graph
from tcpl_plugin.labelers.probe import fit_probe
from tcpl_plugin.utils.registry import Registry

Labeler = Callable[[Tensor, Tensor, Tensor], Any]


def source_only(source: Tensor, labels: Tensor, target: Tensor, logits: Tensor | None = None) -> Tensor:
    return (fit_probe(source, labels, int(labels.max()) + 1)(target) if logits is None else logits).softmax(1)


def propagation(source: Tensor, labels: Tensor, target: Tensor, logits: Tensor | None = None) -> Tensor:
    start = F.normalize(source_only(source, labels, target, logits).sqrt(), p=1, dim=1)
    return Graph(Embedding.fit(torch.cat([source, target]))(target)).diffused(start, 0.6)


LABELERS = Registry[Labeler](
    **{"source-only": source_only, "propagation": propagation, "spl": propagation, "committee": source_only}
)
