"""Passes over whole domains, a batch at a time, with the model in eval mode. Those of training are split over ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tcpl_plugin import ranks
from tcpl_plugin.data.sampling import generator_for
from tcpl_plugin.data.views import Views, batches
from tcpl_plugin.devices import without_tf32
from tcpl_plugin.heads.base import SOURCE, TARGET, UNKNOWN, Examples
from tcpl_plugin.methods.classifier import Classifier
from tcpl_plugin.pseudo_labels.committee import CommitteeOptions, Opinion, Verdict, vote


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad(), without_tf32():
            yield
    finally:
        for part, mode in modes:
            part.training = mode


def joined(parts: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Per-batch tuples of tensors, as one host tensor for each position."""
    return [torch.cat(column).cpu() for column in zip(*parts, strict=True)]


def collect(
    title: str,
    classifier: Classifier,
    views: Views,
    measure: Callable[[Tensor], Sequence[Tensor]],
    indices: Tensor | None = None,
) -> list[Tensor]:
    """Apply `measure` to the feature maps of the clean images, by default of all."""
    with evaluating(classifier):
        return joined([measure(classifier.backbone(views.clean(batch))) for batch in batches(title, views, indices)])


def consult_committee(classifier: Classifier, target: Views, options: CommitteeOptions, seed: int) -> Verdict:
    def opinion(inputs: Tensor) -> Opinion:
        output = classifier.head(classifier.backbone(inputs))
        return Opinion(output.logits, classifier.head.nearest_class(output))

    def verdict(indices: Tensor) -> Verdict:
        generator = generator_for(seed, "batch", int(indices[0]))  # the same views whichever rank makes them
        committee = [opinion(target.strong(indices, generator, member)) for member in range(options.views)]
        return vote(classifier.head(classifier.backbone(target.clean(indices))).logits, committee, options)

    with evaluating(classifier):
        return Verdict(*joined([found for _, found in ranks.shared_out(batches("labelling", target), verdict)]))


def anchor_head(
    classifier: Classifier, source: Views, labels: Tensor, target: Views | None, pseudo_labels: Tensor
) -> None:
    """Offer the head every source image and every pseudo-labelled target image to tie its evidence to."""
    accepted = (pseudo_labels != UNKNOWN).nonzero()[:, 0]
    images = torch.cat([torch.arange(len(source)), accepted])
    domains = torch.cat([torch.full((len(source),), SOURCE), torch.full_like(accepted, TARGET)])

    def encode_domain(views: Views, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        done, to_encode = 0, batches("anchoring", views, images[rows])
        for batch, (maps,) in ranks.shared_out(to_encode, lambda batch: [classifier.backbone(views.clean(batch))]):
            yield rows[done : done + len(batch)], maps
            done += len(batch)

    def encode(rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        yield from encode_domain(source, rows[domains[rows] == SOURCE])
        if target is not None:
            yield from encode_domain(target, rows[domains[rows] == TARGET])

    with evaluating(classifier):
        classifier.head.anchor(Examples(torch.cat([labels, pseudo_labels[accepted]]), domains, images, encode))
