"""Passes over whole domains, a batch at a time, with the model in eval mode. Those of training are split over ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.backbones.probing import in_eval_mode
from tcpl_plugin.data.views import Views, batches
from tcpl_plugin.labelers.suspects import suspect_labels
from tcpl_plugin.nn.head import SOURCE, TARGET, EvidenceHead, Examples
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.training import Callback, Training
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.devices import autocast, without_tf32
from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.sampling import UNSET, spread_by_class


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    with in_eval_mode(module), without_tf32():
        yield


def joined(parts: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Per-batch tuples of tensors, as one CPU tensor for each position."""
    return [torch.cat(column).cpu() for column in zip(*parts, strict=True)]


def collect(
    title: str,
    classifier: Classifier,
    views: Views,
    measure: Callable[[Features], Sequence[Tensor]],
    indices: Tensor | None = None,
) -> list[Tensor]:
    """Apply `measure` to the features of the clean images, by default of all."""
    with evaluating(classifier):
        return joined([measure(classifier.encode(views.clean(batch))) for batch in batches(title, views, indices)])


def pooled_features(classifier: Classifier, views: Views, indices: Tensor | None = None) -> Tensor:
    """(N, D), on the CPU. The ranks share the work."""

    def pooled(rows: Tensor) -> list[Tensor]:
        return [classifier.encode(views.clean(rows)).pooled]

    views = views.pooled()
    with evaluating(classifier):
        found = ranks.shared_out(batches("encoding", views, indices), pooled)
        return torch.cat([part.cpu() for _, (part,) in found] or [torch.empty(0)])


def _of_target(training: Training) -> Tensor:
    marks = torch.zeros(len(training.labels), dtype=torch.bool)
    marks[list(training.labelled_target)] = True
    return marks


def find_suspects(training: Training, among: Tensor | None = None) -> Tensor:
    """Marks the labelled images whose label is probably wrong: `training.suspects`, or else by the present backbone.

    Labelled images of the target are never marked. They lie far from their class because of the shift.
    """
    if training.suspects is not None:
        return training.suspects
    marks = torch.zeros(len(training.labels), dtype=torch.bool)
    rows = (~_of_target(training)).nonzero()[:, 0]
    rows = rows if among is None else rows[torch.isin(rows, among)]
    if len(rows):
        with autocast(training.device, torch.float32):
            features = pooled_features(training.classifier, training.source, rows)
            marks[rows] = suspect_labels(features, training.labels[rows])
    return ranks.from_rank_zero(marks)


def project_head(training: Training) -> None:
    """Offer the head labelled and pseudo-labelled images to project onto, in fp32, as in prediction."""
    training.check_weights()
    classifier = training.classifier
    if not isinstance(classifier.head, EvidenceHead):
        return
    ranks.share_buffers(classifier)
    training.store_pseudo_labels()
    source, labels, target, pseudo_labels = training.source, training.labels, training.target, training.store.labels
    citable = torch.ones(len(labels) + len(pseudo_labels)).bool() if training.citable is None else training.citable
    labelled = citable[: len(labels)].nonzero()[:, 0]
    most = classifier.head.candidates_per_class
    if most:
        spread = torch.isin(labelled, labelled[spread_by_class(labels[labelled], most)])
        labelled = labelled[spread | _of_target(training)[labelled]]
    accepted = (citable[len(labels) :] & (pseudo_labels != UNSET)).nonzero()[:, 0]
    images = torch.cat([labelled, accepted])
    domains = torch.cat([torch.full_like(labelled, SOURCE), torch.full_like(accepted, TARGET)])
    marks = [
        F.pad(marks[labelled], (0, len(accepted)))
        for marks in (find_suspects(training, labelled), _of_target(training))
    ]

    def encode_domain(views: Views, rows: Tensor) -> Iterator[tuple[Tensor, Features]]:
        done, to_encode = 0, batches("projecting", views, images[rows])
        for batch, parts in ranks.shared_out(to_encode, lambda batch: classifier.encode(views.clean(batch))):
            yield rows[done : done + len(batch)], Features(*parts)
            done += len(batch)

    def encode(rows: Tensor) -> Iterator[tuple[Tensor, Features]]:
        yield from encode_domain(source, rows[domains[rows] == SOURCE])
        if target is not None:
            yield from encode_domain(target, rows[domains[rows] == TARGET])

    with evaluating(classifier), autocast(training.device, torch.float32):
        classes = torch.cat([labels[labelled], pseudo_labels[accepted]])
        classifier.head.project(Examples(classes, domains, images, encode, *marks))


class Projection(Callback):
    """Projects prototypes, or refreshes a memory's keys. Training always ends on it."""

    @staticmethod
    def steps(training: Training) -> set[int]:
        head = training.classifier.head
        epochs = training.epochs(training.source or training.views("target"))
        points = head.projection_points(epochs) if isinstance(head, EvidenceHead) else []
        return {max(1, round(point * training.steps)) for point in points}

    def on_step(self, training: Training) -> None:
        if training.steps_done in self.steps(training) | {training.steps}:
            self.project(training)

    project = staticmethod(project_head)
