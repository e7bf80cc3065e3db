"""Any timm or Hugging Face vision model as a function from images to feature maps and a pooled vector."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from tcpl_plugin.backbones.backbone import Backbone, fingerprint
from tcpl_plugin.backbones.built_in import BUILT_IN
from tcpl_plugin.backbones.hub import is_hugging_face, naming_missing_weights
from tcpl_plugin.backbones.hugging_face import HuggingFaceNetwork
from tcpl_plugin.backbones.layout import as_maps
from tcpl_plugin.backbones.probing import check_maps
from tcpl_plugin.backbones.weights import Tensors, load_weights
from tcpl_plugin.errors import TcplError, suggestion

__all__ = ["BUILT_IN", "Backbone", "as_maps", "create_backbone", "fingerprint"]

logger = logging.getLogger(__name__)


def create_backbone(
    name: str,
    image_size: int,
    *,
    pretrained: bool = True,
    weights: Path | None = None,
    blueprint: dict[str, Any] | None = None,
    pooled_output: bool = True,
) -> Backbone:
    """Build a model with its published weights, with those in a file, or with random ones."""
    name = name.removeprefix("timm/")
    build = partial(_network, name, image_size, pretrained and weights is None, blueprint)
    network, can_pool = (build(None), True) if weights is None else load_weights(weights, name, build)
    if pooled_output and not can_pool:
        logger.warning("%s lacks the pooling layers of '%s', so the mean of the patches is used.", weights, name)
    if is_hugging_face(name) and blueprint is None:  # a stored run opens as it was trained
        check_maps(network, name, image_size)
    return Backbone(network, pooled_output and can_pool)


def _network(
    name: str, image_size: int, pretrained: bool, blueprint: dict[str, Any] | None, tensors: Tensors | None
) -> nn.Module:
    if name in BUILT_IN:
        return BUILT_IN[name]()
    if is_hugging_face(name):
        return HuggingFaceNetwork(name, image_size, pretrained, blueprint)
    with naming_missing_weights(name, "pass a file with --weights"):
        return _timm_network(name, image_size, pretrained, tensors)


def _timm_network(name: str, image_size: int, pretrained: bool, tensors: Tensors | None) -> nn.Module:
    import timm

    # A prefix such as "hf-hub:" would let a stored run choose what is downloaded.
    if ":" in name or not timm.is_model(name):
        known = timm.list_models() + timm.list_pretrained()
        raise TcplError(f"timm has no backbone named '{name}'.{suggestion(name, known)}")
    arguments: dict[str, Any] = {"num_classes": 0, "pretrained": pretrained or bool(tensors)}
    if tensors:
        # With a classifier to drop, timm reports what does not fit instead of raising.
        arguments["pretrained_cfg_overlay"] = {"state_dict": tensors, "custom_load": False, "num_classes": 1}
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        arguments["img_size"] = image_size
    network = timm.create_model(name, **arguments)
    network.pretrained_cfg.pop("state_dict", None)
    return network
