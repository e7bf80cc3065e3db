"""The callbacks that label the target."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.data.sampling import UNSET, derive_seed, sample_by_class
from tcpl_plugin.labelers.committee import CRITERIA, CommitteeOptions, Verdict
from tcpl_plugin.labelers.consensus import Votes, consensus
from tcpl_plugin.labelers.overlap import domain_overlap
from tcpl_plugin.labelers.probe import probe_logits, text_scale
from tcpl_plugin.training.callbacks import evenly_spaced
from tcpl_plugin.training.passes import collect, consult_committee, pooled_features
from tcpl_plugin.training.training import Callback, Training
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.devices import autocast
from tcpl_plugin.utils.errors import diverged
from tcpl_plugin.utils.options import Repeats, count_of

COMMITTEE_REFRESHES, CONSENSUS_REFRESHES = 11, 3
SOURCE_SAMPLE = 4096
LABELS_WEIGH = 0.5
"""All the target's given labels together, as a share of the source."""
TEXT_HINT = 0.5
UNTRAINED_SHARE = 0.5
"""Of a run. Until then, the features of a backbone that starts from random weights say too little."""


def repeats(labelled: int, source: int) -> int:
    return max(1, round(LABELS_WEIGH * source / max(1, labelled)))


def refresh_steps(refreshes: Repeats, training: Training) -> set[int]:
    return evenly_spaced(count_of(refreshes, training.epochs(training.views("target"))), training.steps)


@dataclass
class Committee(Callback):
    options: CommitteeOptions

    def on_step(self, training: Training) -> None:
        if training.steps_done in refresh_steps(self.options.refreshes or COMMITTEE_REFRESHES, training):
            ranks.share_buffers(training.classifier)
            seed, target = derive_seed(training.seed, "committee", training.steps_done), training.views("target")
            with autocast(training.device, training.dtype):
                training.store.replace(consult_committee(training.classifier, target, self.options, seed))


@dataclass
class Knowledge:
    """What the consensus knows besides a `Training`'s images."""

    labelled_from: int | None = None
    """The first of the `Training`'s source images that is really a labelled image of the target."""
    given: Tensor | None = None
    """(T,). The labels that the user gave to target images, or UNSET."""
    text: Callable[[Tensor], Tensor] | None = None
    """From pooled features to their cosines with the class names."""
    source: tuple[Tensor, Tensor] | None = None
    """Stored features and labels, in place of a source that is not at hand."""
    source_only: Tensor | None = None
    """(T, C). A stored model's logits, where there are not even those."""

    @property
    def is_stored(self) -> bool:
        """Then it goes stale as soon as the backbone trains."""
        return self.source is not None or self.source_only is not None

    def source_features(self, training: Training, count: int = SOURCE_SAMPLE) -> tuple[Tensor, Tensor]:
        if self.source is not None:
            return self.source
        rows = sample_by_class(training.labels[: self.labelled_from], count)
        return pooled_features(training.classifier, training.source, rows), training.labels[rows]


@dataclass
class Consensus(Callback):
    """Every run takes one consensus, to be judged by. If it `teaches`, that gives the pseudo-labels too."""

    knowledge: Knowledge
    teaches: bool
    refreshes: Repeats | None
    pretrained: bool
    unknown: bool

    def on_step(self, training: Training) -> None:
        if training.target is None or training.steps_done < (not self.pretrained) * UNTRAINED_SHARE * training.steps:
            return
        again = self.teaches and self.refreshes and training.steps_done in refresh_steps(self.refreshes, training)
        if again or not training.store.has_votes:
            self.label(training)

    def label(self, training: Training) -> None:
        ranks.share_buffers(training.classifier)
        store, votes = training.store, Votes(*map(ranks.from_first, self._votes(training)))
        if not store.has_votes:
            store.keep_votes(votes)
        if self.teaches:
            known = votes.labels < store.num_classes
            store.replace(
                Verdict(votes.labels.masked_fill(~known, UNSET), known[:, None].expand(-1, len(CRITERIA)), known)
            )

    def _votes(self, training: Training) -> Votes:
        knowledge, count, seed = self.knowledge, training.store.num_classes, training.seed
        with autocast(training.device, training.dtype):
            target = pooled_features(training.classifier, training.views("target"))
            first_extra = len(training.labels) if knowledge.labelled_from is None else knowledge.labelled_from
            extra_labels = training.labels[first_extra:]
            extra = pooled_features(training.classifier, training.source, first_extra + torch.arange(len(extra_labels)))
            stored = knowledge.source_only
            anchors, labels = knowledge.source_features(training) if stored is None else (target, stored.argmax(1))
        with torch.autocast("cpu", enabled=False):
            source_only = probe_logits(anchors, labels, target, count, seed) if stored is None else stored
            if not all(rows.norm(dim=-1).isfinite().all() for rows in (anchors, target, extra, source_only)):
                raise diverged("The features stopped being finite")
            memberships = F.one_hot(labels, count).float() if stored is None else stored.softmax(1)
            hints, start, overlap = torch.zeros_like(source_only), None, float(training.store.votes.overlap)
            if stored is None and not training.store.has_votes:  # later, training may have forced them together
                overlap = domain_overlap(anchors, labels, target, source_only.argmax(1))
            if stored is None and not self.pretrained and not overlap:
                source_only = _own_logits(training)
            if knowledge.text is not None:
                hints += TEXT_HINT * text_scale(knowledge.text(anchors), labels) * knowledge.text(target)
            if len(extra_labels):
                times = repeats(len(extra_labels), len(labels))
                both = torch.cat([anchors, *[extra] * times]), torch.cat([labels, *[extra_labels] * times])
                start = probe_logits(*both, target, count, seed)
                anchors = torch.cat([anchors, extra])
                memberships = torch.cat([memberships, times * F.one_hot(extra_labels, count)])
            settings = {"start": start, "given": knowledge.given, "hints": hints}
            return consensus(
                anchors, memberships, target, source_only, **settings, overlap=overlap, unknown=self.unknown
            )


def _own_logits(training: Training) -> Tensor:
    """Across a shift, a model from random weights knows more than a probe of it, which sees no augmented view."""
    classifier, target = training.classifier, training.views("target")
    return collect("labelling", classifier, target, lambda seen: [classifier.head(seen).logits.float()])[0]
