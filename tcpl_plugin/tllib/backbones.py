"""timm's models under a script's `-a`, with weights from a file and in mixed precision if those are asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import get_deprecated_models
from torch import Tensor, nn

from tcpl_plugin.backbones import Backbone, create_backbone
from tcpl_plugin.utils.devices import Precision, autocast, choose_device, choose_dtype
from tcpl_plugin.utils.errors import TcplError

# timm's families that return tokens or channels-last maps, on which tllib's own route to timm crashes.
TRANSFORMERS = ["vision_transformer", "deit", "beit", "eva", "swin_transformer", "swin_transformer_v2"]


@dataclass(frozen=True)
class TimmBackbone:
    """What a script finds in `tllib.vision.models` under a timm name."""

    name: str

    def __call__(self, pretrained: bool = True, image_size: int = 224, weights: Path | None = None) -> Backbone:
        return create_backbone(self.name, image_size, pretrained=pretrained, weights=weights)


def timm_backbones() -> dict[str, TimmBackbone]:
    """With the names that timm has since changed, some of which tllib's recipes use."""
    names = [name for name in timm.list_pretrained() if "." in name] + timm.list_models(module=TRANSFORMERS)
    return {name: TimmBackbone(today) for name, today in (get_deprecated_models() | {n: n for n in names}).items()}


def script_backbone(stock: Callable[[], nn.Module], flags: dict[str, Any], weights: Path | None, pool: bool) -> Any:
    """The backbone that a script's `flags` name. `stock` builds it as the script would."""
    from tllib.vision import models

    if not isinstance(factory := vars(models).get(flags.get("arch", "")), TimmBackbone):
        if weights is not None:
            raise TcplError("--weights needs a timm name with its tag after -a, such as resnet50.a1_in1k.")
        return stock()
    size = flags.get("resize_size", 224) if flags.get("val_resizing") == "res." else 224
    backbone = factory(not flags.get("scratch"), size, weights)
    if pool:
        backbone.register_forward_hook(lambda module, inputs, maps: maps.mean((2, 3)))
    return backbone


def speed_up(backbone: Any, precision: Precision) -> Any:
    """Only training steps get mixed precision. Validation stays in fp32, and the checkpoints keep their keys."""
    if precision == "fp16":
        raise TcplError("fp16 needs loss scaling, which tllib's scripts lack. Use --precision bf16 or auto.")
    is_mixed, plain = choose_dtype(precision, choose_device("auto")) == torch.bfloat16, backbone.forward

    def forward(images: Tensor) -> Tensor:
        with autocast(images.device, torch.bfloat16 if is_mixed and backbone.training else torch.float32):
            return plain(images.contiguous(memory_format=torch.channels_last)).float()

    backbone.forward = forward
    return backbone.to(memory_format=torch.channels_last)
