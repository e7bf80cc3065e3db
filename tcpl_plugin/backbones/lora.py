"""Low-rank adapters (Hu et al., 2021), from peft. They exist only in training: a stored model has them merged."""

import copy
from importlib.util import find_spec
from typing import Any

import torch
from pydantic import Field
from torch import nn

from tcpl_plugin.backbones.backbone import Backbone
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.options import Options


class LoraOptions(Options):
    rank: int = Field(default=16, ge=1)
    """Of each adapter, with --tune lora."""


def add_adapters(backbone: Backbone, options: LoraOptions, name: str, image_size: int) -> None:
    """Give an adapter to each linear layer that reads patches, and freeze all other weights."""
    if find_spec("peft") is None:
        raise TcplError("--tune lora needs peft. Install tcpl-plugin with its extra: [lora].")
    layers = _layers_that_read_patches(backbone, image_size)
    if not layers:
        raise TcplError(
            f"--tune lora is for transformers, and '{name}' has no linear layers to adapt. "
            "Give --tune all or --tune none."
        )
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=options.rank, lora_alpha=options.rank, target_modules=layers)
    inject_adapter_in_model(config, backbone)
    backbone.adapted_layers = layers


def _layers_that_read_patches(backbone: Backbone, image_size: int) -> list[str]:
    """By trial, since some attention blocks read a layer's weights without calling it, which would skip its adapter."""
    names = {part: name for name, part in backbone.named_modules() if isinstance(part, nn.Linear)}
    called = set()

    def note(part: nn.Module, inputs: Any, output: Any) -> None:
        if part in names and output.ndim > 2:
            called.add(part)

    with nn.modules.module.register_module_forward_hook(note):
        backbone.sample(image_size)
    return [name for part, name in names.items() if part in called]


@torch.no_grad()
def merged(backbone: Any) -> nn.Module:
    """The same function in the backbone's plain architecture. Training may go on with the original."""
    if not getattr(backbone, "adapted_layers", None):
        return backbone
    plain = copy.deepcopy(backbone).cpu()
    for name in backbone.adapted_layers:
        layer = plain.get_submodule(name)
        layer.merge()
        plain.set_submodule(name, layer.get_base_layer())
    plain.adapted_layers = []
    return plain
