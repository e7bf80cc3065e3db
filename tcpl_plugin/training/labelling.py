"""Labelling the whole target at once: for the baseline, for a frozen backbone, and for a finished run's confidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.domains import CORRECTED
from tcpl_plugin.labelers.probe import fit_probe
from tcpl_plugin.labelers.proposal import LABELERS, Hints, Proposal, propose
from tcpl_plugin.nn.losses import Shot, centroid_labels
from tcpl_plugin.training.classifier import MOST_KEYS
from tcpl_plugin.training.passes import collect, pooled_features
from tcpl_plugin.training.training import Callback, Training
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.devices import autocast
from tcpl_plugin.utils.errors import diverged
from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.options import Repeats, count_of
from tcpl_plugin.utils.sampling import generator_for, sample_by_class

LABELER_REFRESHES = 3
SOURCE_SAMPLE = 4096
"""About how many source images a labeler sees. It bounds the cost of a pass, and the size of a run."""
UNTRAINED_SHARE = 0.5
"""Of a run. Until then, the features of a backbone that starts from random weights say too little."""

REFRESHES = 15
"""As in the authors' code, where that is one an epoch."""


def refresh_steps(refreshes: Repeats, training: Training) -> set[int]:
    """An epoch is a pass over the source, and the labels are made anew between one and the next."""
    epochs = training.epochs(training.source or training.views("target"))
    return evenly_spaced(count_of(refreshes, max(1, epochs - 1)), training.steps)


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
    takes_baseline: bool = True
    """Off in someone else's loop, whose user compares with that loop alone."""


@dataclass
class Labelling(Callback):
    """Takes the baseline's answers before adapting. Without a pseudo-labeler in the steps, it gives their labels."""

    config: Config
    inputs: LabelerInputs = field(default_factory=LabelerInputs)

    @property
    def starts_untrained(self) -> bool:
        return not (self.config.starts_trained or self.config.freeze_backbone or self.inputs.own_logits is not None)

    @property
    def has_baseline(self) -> bool:
        """A backbone that starts from random weights has no fair one, short of training it a second time."""
        return self.inputs.takes_baseline and not self.starts_untrained

    def teaches(self, training: Training) -> bool:
        return self.config.pseudo_labels and training.method.labeler is None

    def on_step(self, training: Training) -> None:
        teaches = self.teaches(training)
        if training.target is None or not (teaches or self.has_baseline):
            return
        if self.starts_untrained and training.steps_done < UNTRAINED_SHARE * training.steps:
            return
        # Frozen features never change, and stored ones would no longer match those of the target.
        refreshes = teaches and not self.config.freeze_backbone and self.inputs.has_source
        due = refresh_steps(self.config.committee.refreshes or LABELER_REFRESHES, training) if refreshes else ()
        if training.steps_done in due or not training.store.has_proposal:
            self.label(training)

    def label(self, training: Training) -> None:
        ranks.share_buffers(training.classifier)
        store = training.store
        with autocast(training.device, training.dtype):
            target = pooled_features(training.classifier, training.views("target"))
            source, baseline = self.source_features(training), self.inputs.own_logits
            # The model's present answers are a better start than a probe of the source in two cases: it began with
            # random weights, or it has been trained on the answers of a classifier that the user brought.
            if self.starts_untrained if baseline is None else store.has_proposal:
                baseline = self._present(training)[1]
        store.keep(self._propose(training, source, target, baseline))
        if self.teaches(training):
            store.replace(store.proposed)
        for buffer in store.buffers():  # another machine may have rounded otherwise
            buffer.copy_(ranks.from_rank_zero(buffer))

    def conclude(self, training: Training, source: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Proposal]:
        """A finished model's pooled features of the target, and the labels that its confidence rests on."""
        if training.store.has_proposal and training.method.labeler is None:
            return pooled_features(training.classifier, training.views("target")), training.store.proposal
        is_sampled = not self.config.unknown and self.inputs.given is None
        target, logits = self._present(training, MOST_KEYS if is_sampled else None)
        return target, self._propose(training, source or self.source_features(training), target, logits)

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

    def _propose(
        self, training: Training, of_source: tuple[Tensor, Tensor], target: Tensor, baseline: Tensor | None
    ) -> Proposal:
        inputs = self.inputs
        store = training.store
        source, labels = of_source
        teaches = self.teaches(training)
        rows = torch.arange(len(training.labels))[len(training.labels[: inputs.source_size]) :]
        with autocast(training.device, training.dtype):
            labelled = pooled_features(training.classifier, training.source, rows)
        if not all(features.norm(dim=-1).isfinite().all() for features in (source, target, labelled)):
            raise diverged("The features stopped being finite")
        # A model that has trained on the user's labels cannot be judged by them, so their first choice stands.
        chosen = store.proposal.labeler
        labeler = chosen if chosen in LABELERS else self.config.labeler
        hints = Hints(
            text=inputs.text if teaches else None,
            unknown=self.config.unknown,
            given=inputs.given,
            suggested=[row for row, how in enumerate(inputs.drawn) if how not in ("", CORRECTED)],
            corrected=[row for row, how in enumerate(inputs.drawn) if how == CORRECTED],
            labelled=(labelled, training.labels[rows]) if len(rows) else None,
        )
        return propose(
            source.reshape(len(labels), target.shape[1]),
            labels,
            target,
            store.num_classes,
            labeler=labeler if teaches else "source-only",
            even=self.config.class_shares == "even",
            baseline=baseline,
            seed=training.seed,
            hints=hints,
        )

    @staticmethod
    def _present(training: Training, most: int | None = None) -> list[Tensor]:
        """The pooled features and the model's logits, of the target or of its first `most` images."""
        classifier, target = training.classifier, training.views("target")

        def measure(encoded: Features) -> list[Tensor]:
            return [encoded.pooled, classifier.head(encoded).logits.float()]

        return collect("labelling", classifier, target, measure, torch.arange(len(target))[:most])


def labelling_of(training: Training) -> Labelling:
    return next(callback for callback in training.callbacks if isinstance(callback, Labelling))


class CentroidLabels(Callback):
    """Labels the target when the source is put away, or at the start if it never is, and at even intervals after."""

    def on_step(self, training: Training) -> None:
        start, classifier = training.source_free_from or 0, training.classifier
        if training.steps_done not in {
            start + number * (training.steps - start) // REFRESHES for number in range(REFRESHES)
        }:
            return

        def measure(encoded: Features) -> list[Tensor]:
            output = classifier.head(encoded)
            return [output.features.float(), output.logits.float().softmax(1)]

        ranks.share_buffers(classifier)
        with autocast(training.device, training.dtype):
            outputs = collect("labelling", classifier, training.views("target"), measure)
        (shot,) = (term for term in training.method.terms.values() if isinstance(term, Shot))
        shot.labels.copy_(ranks.from_rank_zero(centroid_labels(*outputs)))


def evenly_spaced(count: int, steps: int) -> set[int]:
    return {max(1, number * steps // (count + 1)) for number in range(1, count + 1)}
