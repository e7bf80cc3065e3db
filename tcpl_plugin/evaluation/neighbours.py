"""The images of a domain that each prototype or slot is most like."""

from typing import NamedTuple

import torch
from torch import Tensor

from tcpl_plugin.data.views import Views, batches
from tcpl_plugin.heads.evidence import Matches, with_evidence
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.passes import evaluating

NEIGHBOURS = 5
SAME_IMAGE_COSINE = 0.9999
CONSISTENT_SHARE = 0.5
"""A unit carries over to a domain when more than this share of its nearest images there is of its class."""


class Neighbours(NamedTuple):
    """(k, C, U), the nearest first, with boxes (k, C, U, 4) if the head has them."""

    images: Tensor
    similarity: Tensor
    boxes: Tensor | None


class NearestSoFar:
    """Fed a batch at a time. A unit's own image is left out, with a similarity of -inf: it is no evidence."""

    def __init__(self, count: int = NEIGHBOURS) -> None:
        self.count, self._kept = count, list[Tensor]()

    def add(self, indices: Tensor, matches: Matches) -> None:
        similarity, cosine, boxes = matches
        images = indices.to(similarity.device)[:, None, None].expand_as(similarity)
        similarity = similarity.masked_fill(cosine > SAME_IMAGE_COSINE, -torch.inf)
        found = [images[..., None], similarity[..., None]] + ([] if boxes is None else [boxes])
        found = [torch.cat(pair) for pair in zip(self._kept, found, strict=True)] if self._kept else found
        order = found[1].topk(min(self.count, len(found[1])), dim=0).indices
        self._kept = [column.take_along_dim(order, 0) for column in found]

    def neighbours(self) -> Neighbours:
        images, similarity, *boxes = (column.cpu() for column in self._kept)
        return Neighbours(images[..., 0], similarity[..., 0], boxes[0] if boxes else None)


def nearest_images(classifier: Classifier, views: Views, count: int = NEIGHBOURS) -> Neighbours:
    nearest = NearestSoFar(count)
    with evaluating(classifier):
        for indices in batches("matching", views):
            nearest.add(indices, with_evidence(classifier.head).matches(classifier.encode(views.clean(indices))))
    return nearest.neighbours()


def own_class_share(neighbours: Neighbours, labels: Tensor) -> Tensor:
    """(C, U): how many of each unit's nearest images are of its class, out of as many as that class could supply."""
    classes = torch.arange(neighbours.images.shape[1])
    hits = (labels[neighbours.images] == classes[:, None]) & neighbours.similarity.isfinite()
    supply = (labels == classes[:, None]).sum(1).clamp(1, len(hits))
    return (hits & (torch.arange(len(hits))[:, None] < supply)[..., None]).sum(0) / supply[:, None]
