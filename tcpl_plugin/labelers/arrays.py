"""Checking the arrays that a user gives to a labeler, and those that a user's labeler returns."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.sampling import UNSET

Array = Any
"""A NumPy array, a tensor or nested lists."""


class Arrays(NamedTuple):
    """A labeler's input, on the CPU."""

    source: Tensor
    """(S, D), in fp32."""
    labels: Tensor
    """(S,). Positions in `classes`."""
    target: Tensor
    """(T, D), in fp32."""
    classes: np.ndarray
    """(C,). The different labels as they were given, sorted."""


def checked(source_features: Array, source_labels: Array, target_features: Array) -> Arrays:
    source = matrix(source_features, "source_features")
    target = matrix(target_features, "target_features")
    if source.shape[1] != target.shape[1]:
        raise TcplError(
            f"source_features have {source.shape[1]} columns and target_features {target.shape[1]}. "
            "Encode both with the same backbone."
        )
    try:
        names = _as_numpy(source_labels)
        classes, labels = np.unique(names, return_inverse=True)
    except (TypeError, ValueError) as error:
        raise TcplError("source_labels must be all numbers or all names, with none missing.") from error
    if names.shape != (len(source),):
        raise TcplError(f"source_labels must have the shape ({len(source)},), one for each row, not {names.shape}.")
    if classes.dtype.kind == "f" and not (np.isfinite(classes) & (classes == classes.round())).all():
        raise TcplError("source_labels must be whole numbers or names, with none missing.")
    return Arrays(source, torch.from_numpy(labels).long(), target, classes)


def matrix(values: Array, name: str) -> Tensor:
    """`values` as a finite fp32 tensor (N, D) on the CPU."""
    try:
        found = torch.from_numpy(np.require(_as_numpy(values), np.float32, ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise TcplError(f"{name} must be an array of numbers, with one row for each image.") from error
    if found.ndim != 2 or not found.numel():
        advice = " Pool the maps first, as with maps.mean((2, 3))." if found.ndim == 4 else ""
        raise TcplError(
            f"{name} must have one row of numbers for each image, not the shape {tuple(found.shape)}.{advice}"
        )
    is_finite = found.norm(dim=1).isfinite()
    if not is_finite.all():
        raise TcplError(f"{name} must be finite, but row {int(is_finite.int().argmin())} is not.")
    return found


def as_probabilities(answer: Array, size: int, num_classes: int, labeler: str) -> Tensor:
    """(T, C), from what a labeler returned. A row of zeros stands for no label."""

    def fault(what: str) -> TcplError:
        return TcplError(
            f"The labeler '{labeler}' returned {what}. It must return labels of the shape ({size},), from 0 to "
            f"{num_classes - 1} or -1 for none, or probabilities of the shape ({size}, {num_classes})."
        )

    try:
        found = torch.from_numpy(_as_numpy(answer).astype(np.float32))
    except (TypeError, ValueError) as error:
        raise fault(f"a {type(answer).__name__} that is not an array of numbers") from error
    if found.shape not in ((size,), (size, num_classes)):
        raise fault("None" if answer is None else f"the shape {tuple(found.shape)}")
    if found.ndim == 2:
        if not (found.isfinite() & (found >= 0)).all():
            raise fault("numbers that are negative or not finite (logits need a softmax)")
        return F.normalize(found, p=1, dim=1)
    is_wrong = (found != found.round()) | (found < UNSET) | (found >= num_classes)
    if is_wrong.any():
        raise fault(f"the label {float(found[is_wrong][0]):g}")
    return (found[:, None] == torch.arange(num_classes)).float()


def _as_numpy(values: Array) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)
