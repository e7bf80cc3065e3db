"""The callbacks that label the target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.domains import CORRECTED
from tcpl_plugin.labelers import LABELERS, Proposal, fit_probe, propose
from tcpl_plugin.labelers.committee import CommitteeOptions
from tcpl_plugin.training.callbacks import evenly_spaced
from tcpl_plugin.training.passes import collect, consult_committee, pooled_features
from tcpl_plugin.training.training import Callback, Training
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.devices import autocast
from tcpl_plugin.utils.errors import diverged
from tcpl_plugin.utils.options import Repeats, count_of
from tcpl_plugin.utils.sampling import derive_seed, generator_for, sample_by_class

COMMITTEE_REFRESHES, LABELER_REFRESHES = 11, 3
SOURCE_SAMPLE = 4096
"""About how many source images a labeler sees. It bounds the cost of a pass, and the size of a run."""
UNTRAINED_SHARE = 0.5
"""Of a run. Until then, the features of a backbone that starts from random weights say too little."""


def refresh_steps(refreshes: Repeats, training: Training) -> set[int]:
    """An epoch is a pass over the source, and the labels are made anew between one and the next."""
    epochs = training.epochs(training.source or training.views("target"))
    return evenly_spaced(count_of(refreshes, max(1, epochs - 1)), training.steps)


@dataclass
class Committee(Callback):
    """TCPL's pseudo-labels: the model's own answers, kept where strong views of the image bear them out."""

    options: CommitteeOptions

    def on_step(self, training: Training) -> None:
        if training.steps_done in refresh_steps(self.options.refreshes or COMMITTEE_REFRESHES, training):
            ranks.share_buffers(training.classifier)
            seed, target = derive_seed(training.seed, "committee", training.steps_done), training.views("target")
            with autocast(training.device, training.dtype):
                training.store.replace(*consult_committee(training.classifier, target, self.options, seed))


@dataclass
class LabelerInputs:
    """What a labeler is given besides the features of a `Training`'s images."""

    source_size: int | None = None
    """The `Training`'s labelled images from this one on are the user's labelled images of the target."""
    given: Tensor | None = None
    """(T,). The labels that the user gave to target images, or UNSET."""
    drawn: Sequence[str] = ()
    """(T,). How each of those was picked, where that is known."""
    text: Callable[[Tensor], Tensor] | None = None
    """From pooled features to their cosines with the class names."""
    stored_source: tuple[Tensor, Tensor] | None = None
    """An earlier run's source features and labels, in place of a source that is not at hand."""
    own_logits: Tensor | None = None
    """(T, C). Those of a model that the user brought, which is then the baseline."""
    has_source: bool = True


@dataclass
class Labelling(Callback):
    """Takes the baseline's answers before adapting, and trains on the labeler's proposal unless the committee does."""

    config: Config
    inputs: LabelerInputs = field(default_factory=LabelerInputs)

    @property
    def teaches(self) -> bool:
        return self.config.pseudo_labels and not self.config.uses_committee

    @property
    def starts_untrained(self) -> bool:
        return not (self.config.starts_trained or self.config.freeze_backbone or self.inputs.own_logits is not None)

    def on_step(self, training: Training) -> None:
        if training.target is None or training.steps_done < self.starts_untrained * UNTRAINED_SHARE * training.steps:
            return
        # Frozen features never change, and stored ones would no longer match those of the target.
        refreshes = self.teaches and not self.config.freeze_backbone and self.inputs.has_source
        due = refresh_steps(self.config.committee.refreshes or LABELER_REFRESHES, training) if refreshes else ()
        if training.steps_done in due or not training.store.has_proposal:
            self.label(training)

    def label(self, training: Training) -> None:
        ranks.share_buffers(training.classifier)
        store = training.store
        store.keep(self._propose(training))
        if self.teaches:
            store.replace(store.proposed)
        for buffer in store.buffers():  # another machine may have rounded otherwise
            buffer.copy_(ranks.from_first(buffer))

    def source_features(self, training: Training) -> tuple[Tensor, Tensor]:
        """The pooled features and the labels of a random sample of the source, with enough of each class."""
        if self.inputs.stored_source is not None:
            return self.inputs.stored_source
        labels = training.labels[: self.inputs.source_size]
        order = torch.randperm(len(labels), generator=generator_for(0, "source sample"))
        rows = order[sample_by_class(labels[order], SOURCE_SAMPLE)].sort().values
        return pooled_features(training.classifier, training.source, rows), labels[rows]

    def source_only(self, training: Training) -> Callable[[Tensor], Tensor]:
        """The baseline, from pooled features to logits. Call it before the backbone trains."""
        with autocast(training.device, training.dtype):
            source = self.source_features(training)
        return fit_probe(*source, training.store.num_classes, training.seed)

    def _propose(self, training: Training) -> Proposal:
        inputs, classifier, store = self.inputs, training.classifier, training.store
        rows = torch.arange(len(training.labels))[len(training.labels[: inputs.source_size]) :]
        with autocast(training.device, training.dtype):
            target = pooled_features(classifier, training.views("target"))
            source, labels = self.source_features(training)
            labelled = pooled_features(classifier, training.source, rows)
            baseline = inputs.own_logits
            # A model from random weights has seen augmented views, which a probe of its features has not. And one that
            # has learned from a user's model knows what that knew, which the source alone may not teach.
            if self.starts_untrained if baseline is None else store.has_proposal:
                baseline = self._present_logits(training)
        if not all(features.norm(dim=-1).isfinite().all() for features in (source, target, labelled)):
            raise diverged("The features stopped being finite")
        # A model that has trained on the user's labels cannot be judged by them, so their first choice stands.
        labeler = chosen if (chosen := store.proposal.labeler) in LABELERS else self.config.labeler
        return propose(
            source.reshape(len(labels), target.shape[1]),
            labels,
            target,
            store.num_classes,
            labeler=labeler if self.teaches else "source-only",
            even=self.config.class_shares == "even",
            baseline=baseline,
            text=inputs.text if self.teaches else None,
            given=inputs.given,
            suggested=[row for row, how in enumerate(inputs.drawn) if how not in ("", CORRECTED)],
            corrected=[row for row, how in enumerate(inputs.drawn) if how == CORRECTED],
            labelled=(labelled, training.labels[rows]) if len(rows) else None,
            unknown=self.config.unknown,
            seed=training.seed,
        )

    @staticmethod
    def _present_logits(training: Training) -> Tensor:
        classifier, target = training.classifier, training.views("target")
        return collect("labelling", classifier, target, lambda seen: [classifier.head(seen).logits.float()])[0]


def labelling_of(training: Training) -> Labelling:
    return next(callback for callback in training.callbacks if isinstance(callback, Labelling))
