"""Hugging Face vision models, with the few attributes of a timm model that `Backbone` uses."""

import inspect
import logging
import math
from typing import Any

import torch
from torch import Tensor, nn

from tcpl_plugin.backbones.hub import NO_FOREIGN_CODE, pretrained_model, using_transformers
from tcpl_plugin.backbones.layout import as_maps, with_pooled
from tcpl_plugin.backbones.preprocessing import as_config, from_config, from_processor
from tcpl_plugin.backbones.probing import map_shape
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.features import Features

logger = logging.getLogger(__name__)


class HuggingFaceNetwork(nn.Module):
    """`blueprint` rebuilds it, with random weights, without a download. No model's own code is ever run."""

    def __init__(self, name: str, image_size: int | None, pretrained: bool, blueprint: dict[str, Any] | None) -> None:
        super().__init__()
        with using_transformers(name):
            from transformers import AutoConfig, AutoModel

            if blueprint is None:
                config, self.pretrained_cfg = _published_config(name), _input_statistics(name)
            else:
                config, self.pretrained_cfg = AutoConfig.for_model(**blueprint["config"]), blueprint["statistics"]
            if config.model_type.startswith("timm"):
                raise TcplError(f"'{name}' wraps a timm model. Give --backbone timm's own name for it.")
            if pretrained:
                model, missing = pretrained_model(name, config)
            else:
                model, missing = AutoModel.from_config(config, **NO_FOREIGN_CODE), set()
            self.blueprint = {"config": config.to_diff_dict(), "statistics": self.pretrained_cfg}
        self.model = getattr(model, "vision_model", model).float()
        if getattr(getattr(self.model, "pooler", None), "dense", None) is not None:
            self.model.pooler = None  # a ViT's is unused here, and most checkpoints leave it random
        used = self.model.state_dict(prefix="" if self.model is model else "vision_model.")
        if missing := {key for key in missing & used.keys() if not key.endswith(("mask_token", "batches_tracked"))}:
            logger.warning(
                "'%s' lacks %d tensors, such as '%s'. They start at random.", name, len(missing), min(missing)
            )
        self._takes = set(inspect.signature(self.model.forward).parameters)
        self.num_features = map_shape(self, name, from_config(self.pretrained_cfg, image_size).size)[0]

    def forward(self, images: Tensor) -> Tensor:
        return self._outputs(images)[0]

    forward_features = forward

    def own_features(self, images: Tensor) -> Features:
        return with_pooled(*self._outputs(images))

    def _outputs(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        config, arguments = self.model.config, dict[str, Any]()
        patch = getattr(config, "patch_size", None)
        across = images.shape[-1] // (patch if isinstance(patch, int) else 1)
        if "interpolate_pos_encoding" in self._takes:
            arguments["interpolate_pos_encoding"] = True
        if "noise" in self._takes and getattr(config, "mask_ratio", None) == 0:  # which sorts an MAE's patches
            arguments["noise"] = torch.arange(across**2, device=images.device).expand(len(images), -1)
        output = self.model(pixel_values=images.flip(1) if self.pretrained_cfg.get("bgr") else images, **arguments)
        tokens, pooled = output.last_hidden_state, output.get("pooler_output")
        if tokens.ndim != 3:
            return tokens, None
        # Class and register tokens come first. A Swin has neither, and fewer tokens than its patch size suggests.
        side = min(across, math.isqrt(tokens.shape[1]))
        if pooled is None and tokens.shape[1] > side * side:
            pooled = tokens[:, 0]
        return as_maps(tokens[:, -side * side :], self), pooled


def _published_config(name: str) -> Any:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0  # hiding patches is for pretraining
    return config


def _input_statistics(name: str) -> dict[str, Any]:
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    is_bgr = bool(getattr(processor, "do_flip_channel_order", False))
    return as_config(from_processor(processor, name)) | {"bgr": is_bgr}
