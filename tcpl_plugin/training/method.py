"""A classifier and the terms of its loss. Our trainer and tllib's loops both compute a step's losses here."""

from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor, nn

from tcpl_plugin.nn.heads.base import HeadOutput, Step
from tcpl_plugin.nn.losses import Loss
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.features import Encoded


class Batch(NamedTuple):
    inputs: Encoded
    sizes: dict[str, int]
    """The parts of `inputs` in order, by their names in `Step`."""
    known: dict[str, Tensor]
    """The rest of `Step`."""


class Method(nn.Module):
    """All inputs go through the network in one pass, so that batch norm sees both domains, as in tllib."""

    def __init__(self, classifier: Classifier, terms: dict[str, Loss]) -> None:
        super().__init__()
        self.classifier, self.terms = classifier, nn.ModuleDict(terms)
        self.needs = {part for term in terms.values() for part in term.needs}

    def forward(self, batch: Batch) -> tuple[HeadOutput, dict[str, Tensor], dict[str, Tensor]]:
        """The head's output, the weighted losses whose sum is minimised, and other figures for the log."""
        head = self.classifier.head
        output = head(self.classifier.encode(batch.inputs))
        parts = zip(batch.sizes.items(), accumulate(batch.sizes.values()), strict=True)
        step = Step(**{name: output.rows(end - size, end) for (name, size), end in parts}, **batch.known)
        terms: Any = self.terms.items()
        losses = {name: term.weight * term.loss(step) for name, term in terms if batch.sizes.keys() >= {*term.needs}}
        own = head.losses(step)
        if shared := [name for name in own if name in losses]:
            raise TcplError(f"A loss and one of the head's own are both called '{shared[0]}'. Rename one.")
        return output, losses | own, head.observe(step)
