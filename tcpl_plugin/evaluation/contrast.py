"""Why one class and not another: each cell's share of the difference between two scores."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.nn.heads import ExampleHead, Head, MemoryHead, PrototypeHead
from tcpl_plugin.nn.heads.windows import grid_shape
from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.sampling import UNSET


def contrast_maps(head: Head, encoded: Features, classes: Tensor, rivals: Tensor) -> Tensor | None:
    """(B, H, W). Each adds up to the score of `classes` (B,) less that of `rivals` (B,). None for other heads."""
    if isinstance(head, PrototypeHead):
        maps = _prototype_score_maps(head, encoded)
        images = torch.arange(len(classes), device=classes.device)
        return maps[images, classes] - maps[images, rivals]
    if isinstance(head, ExampleHead | MemoryHead):
        return _score_map(head, encoded, classes) - _score_map(head, encoded, rivals)
    return None


def shares_of_maximum(values: Tensor) -> Tensor:
    """The Shapley values of the maximum over the last dimension: those that reach a level share the step up to it."""
    ranked, order = values.sort(descending=True)
    steps = ranked - F.pad(ranked[..., 1:], (0, 1))
    sharers = torch.arange(1, values.shape[-1] + 1, device=values.device)
    shares = (steps / sharers).flip(-1).cumsum(-1).flip(-1)
    return torch.empty_like(shares).scatter(-1, order, shares)


def _score_map(head: ExampleHead | MemoryHead, encoded: Features, classes: Tensor) -> Tensor:
    evidence = head.evidence(encoded, classes)
    assert evidence.maps is not None
    exists = (evidence.units != UNSET)[..., None, None]
    total = (evidence.maps * exists).sum(1)
    # A class with no evidence has a fixed score, which is no cell's more than another's.
    scores = head.scores(head(encoded)).gather(1, classes[:, None])
    return torch.where(exists.any(1), total, scores[..., None] / total[0].numel())


def _prototype_score_maps(head: PrototypeHead, encoded: Features) -> Tensor:
    """(B, C, H, W). A match is shared with the patches that would stand in for it, and a patch's part by its cells."""
    by_patch, boxes = head.patch_similarities(encoded)
    matched = head(encoded).detail
    assert matched is not None
    # A better patch than the match is one that another prototype of the class has taken.
    capped = by_patch.movedim(1, -1).minimum(matched[..., None])
    height, width = grid_shape(encoded.maps, head.options.grid)
    by_cell = (shares_of_maximum(capped) @ _cell_weights(boxes, height, width)).movedim(-1, 1)
    scores = head.weigh(by_cell.flatten(0, 1))
    return scores.unflatten(0, (-1, height, width)).movedim(-1, 1)


def _cell_weights(boxes: Tensor, height: int, width: int) -> Tensor:
    """(N, H × W): even over the cells of each of `boxes` (N, 4), and 0 elsewhere."""
    left, top, right, bottom = boxes[:, :, None, None].unbind(1)
    rows = (torch.arange(height, device=boxes.device)[:, None] + 0.5) / height
    columns = (torch.arange(width, device=boxes.device) + 0.5) / width
    inside = ((top < rows) & (rows < bottom) & (left < columns) & (columns < right)).flatten(1)
    return inside / inside.sum(1, keepdim=True)
