"""Passes over whole domains, a batch at a time, with the model in eval mode."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Generator, Tensor, nn

from tcpl_plugin.data.views import Views
from tcpl_plugin.heads.base import SOURCE, TARGET, UNKNOWN, Examples
from tcpl_plugin.methods.classifier import Classifier
from tcpl_plugin.progress import progress_bar
from tcpl_plugin.pseudo_labels.committee import CommitteeOptions, Opinion, Verdict, vote

PASS_BATCH = 32


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, mode in modes:
            part.training = mode


def batches(title: str, indices: Tensor) -> Iterator[Tensor]:
    with progress_bar(title, len(indices)) as advance:
        for batch in indices.split(PASS_BATCH) if len(indices) else ():
            yield batch
            advance(len(batch))


def joined(parts: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Per-batch tuples of tensors, as one host tensor for each position."""
    return [torch.cat(column).cpu() for column in zip(*parts, strict=True)]


def collect(
    title: str, classifier: Classifier, views: Views, measure: Callable[[Tensor], Sequence[Tensor]]
) -> list[Tensor]:
    """Apply `measure` to the feature maps of every clean image."""
    with evaluating(classifier):
        everything = batches(title, torch.arange(len(views)))
        return joined([measure(classifier.backbone(views.clean(indices))) for indices in everything])


def consult_committee(
    classifier: Classifier, target: Views, options: CommitteeOptions, generator: Generator
) -> Verdict:
    def opinion(inputs: Tensor) -> Opinion:
        output = classifier.head(classifier.backbone(inputs))
        return Opinion(output.logits, classifier.head.nearest_class(output))

    verdicts = []
    with evaluating(classifier):
        for indices in batches("labelling", torch.arange(len(target))):
            committee = [opinion(target.strong(indices, generator, member)) for member in range(options.views)]
            verdicts.append(vote(opinion(target.clean(indices)).logits, committee, options))
    return Verdict(*joined(verdicts))


def anchor_head(
    classifier: Classifier, source: Views, labels: Tensor, target: Views | None, pseudo_labels: Tensor
) -> None:
    """Offer the head every source image and every pseudo-labelled target image to tie its evidence to."""
    accepted = (pseudo_labels != UNKNOWN).nonzero()[:, 0]
    images = torch.cat([torch.arange(len(source)), accepted])
    domains = torch.cat([torch.full((len(source),), SOURCE), torch.full_like(accepted, TARGET)])

    def encode(rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for domain, views in ((SOURCE, source), (TARGET, target)):
            if views is not None:
                for batch in batches("anchoring", rows[domains[rows] == domain]):
                    yield batch, classifier.backbone(views.clean(images[batch]))

    with evaluating(classifier):
        classifier.head.anchor(Examples(torch.cat([labels, pseudo_labels[accepted]]), domains, images, encode))
