"""Mixed precision and channels-last for the backbone of a script that knows nothing of either."""

import torch
from torch import Tensor, nn

from tcpl_plugin.utils.devices import Precision, autocast, choose_device, choose_dtype
from tcpl_plugin.utils.errors import TcplError


def speed_up(backbone: nn.Module, precision: Precision) -> None:
    """Only training steps change: validation and anchoring stay in fp32, and the checkpoints keep their keys."""
    if precision == "fp16":
        raise TcplError("fp16 needs loss scaling, which tllib's scripts lack. Use --precision bf16 or auto.")
    dtype, plain = choose_dtype(precision, choose_device("auto")), backbone.forward
    dtype = dtype if dtype == torch.bfloat16 else torch.float32

    def forward(images: Tensor) -> Tensor:
        with autocast(images.device, dtype if backbone.training else torch.float32):
            return plain(images.contiguous(memory_format=torch.channels_last)).float()

    backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    backbone.forward = forward  # type: ignore[method-assign]
