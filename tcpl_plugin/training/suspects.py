"""Finding labelled images whose label is probably wrong."""

import torch
from torch import Tensor
from torch.nn import functional as F

NEIGHBOURS = 10


def suspect_labels(features: Tensor, labels: Tensor) -> Tensor:
    """(N,) booleans, for pooled `features` (N, D) and their `labels` (N,). A class is never suspect as a whole."""
    points, sizes = F.normalize(features - features.mean(0), dim=1), labels.bincount()
    count = min(NEIGHBOURS + 1, len(points))
    nearest = torch.cat([(part @ points.T).topk(count).indices[:, 1:] for part in points.split(1024)])
    suspect = (labels[nearest] == labels[:, None]).sum(1) < 0.2 * (sizes[labels] - 1).clamp(max=NEIGHBOURS)
    return suspect & (labels[~suspect].bincount(minlength=len(sizes)) > 0)[labels]
