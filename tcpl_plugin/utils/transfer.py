"""Copying a tensor to a device without waiting, where that is safe."""

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, which does not wait for a CUDA device.

    Other copies must wait. One to the host can be read before it has landed, and one to MPS can read its source after
    that has been freed (pytorch/pytorch#189690).
    """
    if device.type != "cuda":
        return tensor.to(device)
    if tensor.is_cpu and not tensor.is_pinned():  # a copy from pageable memory may wait, whatever it is told
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)
