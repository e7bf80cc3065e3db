"""Hugging Face vision models, with the few attributes of a timm model that `Backbone` uses."""

import inspect
import math
from importlib.util import find_spec
from typing import Any

from torch import Tensor, nn

from tcpl_plugin.backbones.layout import as_maps, with_pooled
from tcpl_plugin.errors import TcplError
from tcpl_plugin.features import Features


class HuggingFaceNetwork(nn.Module):
    """`blueprint` rebuilds it, with random weights, without a download. No model's own code is ever run."""

    def __init__(self, name: str, pretrained: bool, blueprint: dict[str, Any] | None) -> None:
        super().__init__()
        if find_spec("transformers") is None:
            raise TcplError(f"'{name}' is a Hugging Face model, which needs one more package: pip install transformers")
        from transformers import AutoConfig, AutoImageProcessor, AutoModel

        if blueprint is None:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            self.pretrained_cfg = {"mean": list(processor.image_mean), "std": list(processor.image_std)}
        else:
            config, self.pretrained_cfg = AutoConfig.for_model(**blueprint["config"]), blueprint["statistics"]
        if config.model_type.startswith("timm"):
            raise TcplError(f"'{name}' wraps a timm model. Give --backbone timm's own name for it.")
        if pretrained:
            model = AutoModel.from_pretrained(name, config=config, trust_remote_code=False, use_safetensors=True)
        else:
            model = AutoModel.from_config(config, trust_remote_code=False)
        self.blueprint = {"config": config.to_diff_dict(), "statistics": self.pretrained_cfg}
        self.model = getattr(model, "vision_model", model).float()
        if getattr(getattr(self.model, "pooler", None), "dense", None) is not None:
            self.model.pooler = None  # a ViT's is unused here, and most checkpoints leave it random
        widths = getattr(self.model.config, "hidden_sizes", None)
        self.num_features = widths[-1] if widths else self.model.config.hidden_size
        resizable = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self._arguments = {"interpolate_pos_encoding": True} if resizable else {}

    def forward_features(self, images: Tensor) -> Tensor:
        return self._outputs(images)[0]

    def own_features(self, images: Tensor) -> Features:
        return with_pooled(*self._outputs(images))

    def _outputs(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        output = self.model(pixel_values=images, **self._arguments)
        tokens, pooled = output.last_hidden_state, output.get("pooler_output")
        if tokens.ndim != 3:
            return tokens, None
        # Class and register tokens come first. A Swin has neither, and fewer tokens than its patch size suggests.
        side = min(images.shape[-1] // self.model.config.patch_size, math.isqrt(tokens.shape[1]))
        if pooled is None and tokens.shape[1] > side * side:
            pooled = tokens[:, 0]
        return as_maps(tokens[:, -side * side :], self), pooled
