"""timm's models under a script's `-a`, with weights from a file if that is asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
from timm.models import get_deprecated_models
from torch import Tensor, nn

from tcpl_plugin.backbones import create_backbone
from tcpl_plugin.nn.classifiers import TimmFeatures
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.features import as_maps

# timm's families that return tokens or channels-last maps, on which tllib's own route to timm crashes.
TRANSFORMERS = ["vision_transformer", "deit", "beit", "eva", "swin_transformer", "swin_transformer_v2"]


class PooledTimm(TimmFeatures):
    """For --no-pool: a transformer's own pooled output, such as its class token, as timm gave it to tllib's authors."""

    def forward(self, images: Tensor) -> Tensor:
        output = self.network.forward_features(images)
        if output.ndim == 3:
            return self.network.forward_head(output, pre_logits=True)
        return as_maps(output, self.network).mean((2, 3))


@dataclass(frozen=True)
class TimmBackbone:
    """What a script finds in `tllib.vision.models` under a timm name."""

    name: str

    def __call__(self, pretrained: bool = True, image_size: int = 224, weights: Path | None = None) -> nn.Module:
        return TimmFeatures(create_backbone(self.name, image_size, pretrained=pretrained, weights=weights).network)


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
    return PooledTimm(backbone.network) if pool else backbone
