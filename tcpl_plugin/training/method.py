"""A classifier and the terms of its loss. Our trainer and tllib's loops both compute a step's losses here."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor, nn

from tcpl_plugin.labelers.criteria import Predictions
from tcpl_plugin.nn.heads.base import HeadOutput, Step
from tcpl_plugin.nn.losses.base import Loss
from tcpl_plugin.nn.pseudo_labeler import ConsistencyPseudoLabeler, running_statistics_kept
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.features import Encoded
from tcpl_plugin.utils.sampling import UNSET

PSEUDO_LABELS = "pseudo-labels"
"""Among a step's figures, the labels that the pseudo-labeler accepted, with UNSET for the others."""


class Batch(NamedTuple):
    inputs: Encoded
    sizes: dict[str, int]
    """The parts of `inputs` in order, by their names in `Step`."""
    known: dict[str, Tensor]
    """The rest of `Step`."""
    strong_views: Sequence[Encoded] = ()
    """Of the target, for the pseudo-labeler."""


class Method(nn.Module):
    """All inputs go through the network in one pass, so that batch norm sees both domains, as in tllib."""

    def __init__(
        self, classifier: Classifier, terms: dict[str, Loss], labeler: ConsistencyPseudoLabeler | None = None
    ) -> None:
        super().__init__()
        self.classifier, self.terms, self.labeler = classifier, nn.ModuleDict(terms), labeler
        self.needs = {part for term in terms.values() for part in term.needs}
        if labeler is not None:  # the target's own batch is then the pseudo-labelled one
            self.needs = (self.needs | {"source", "target"}) - {"pseudo_labelled"}

    def forward(self, batch: Batch) -> tuple[HeadOutput, dict[str, Tensor], dict[str, Tensor]]:
        """The head's output, the weighted losses whose sum is minimised, and other figures for the log."""
        head = self.classifier.head
        output = head(self.classifier.encode(batch.inputs))
        parts = zip(batch.sizes.items(), accumulate(batch.sizes.values()), strict=True)
        step = Step(**{name: output.rows(end - size, end) for (name, size), end in parts}, **batch.known)
        losses: dict[str, Tensor] = {}
        figures = {}
        if self.labeler is not None and batch.strong_views:
            seen = step.target.logits, step.target.features, step.source.features, step.labels
            with running_statistics_kept(self.classifier, len(step.target.logits)):
                losses, mask, labels = self.labeler.losses(self._predictions, batch.strong_views, *seen)
            figures[PSEUDO_LABELS] = labels.masked_fill(mask == 0, UNSET)
            step = step._replace(pseudo_labelled=step.target, pseudo_labels=figures[PSEUDO_LABELS])
        terms: Any = self.terms.items()
        able = {name: term for name, term in terms if all(getattr(step, part) is not None for part in term.needs)}
        for more in ({name: term.weight * term.loss(step) for name, term in able.items()}, head.losses(step)):
            if shared := [name for name in more if name in losses]:
                raise TcplError(f"Two of the losses are called '{shared[0]}'. Rename one.")
            losses = losses | more
        return output, losses, figures | head.observe(step)

    def _predictions(self, inputs: Encoded) -> Predictions:
        head = self.classifier.head
        output = head(self.classifier.encode(inputs))
        return Predictions(output.logits, lambda: head.nearest_class(output), output.features)
