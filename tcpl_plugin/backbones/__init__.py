"""A timm model, a Hugging Face model or a user's own as a function from images to feature maps and a pooled vector."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tcpl_plugin.backbones.backbone import Backbone, alike, fingerprint
from tcpl_plugin.backbones.built_in import BUILT_IN
from tcpl_plugin.backbones.hub import is_hugging_face, naming_missing_weights
from tcpl_plugin.backbones.hugging_face import HuggingFaceNetwork
from tcpl_plugin.backbones.layout import as_maps
from tcpl_plugin.backbones.own import OwnNetwork, is_own, is_timm, own_module
from tcpl_plugin.backbones.preprocessing import from_config
from tcpl_plugin.backbones.probing import check_maps
from tcpl_plugin.backbones.weights import Tensors, input_config, load_weights
from tcpl_plugin.utils.errors import TcplError, suggestion

__all__ = ["BUILT_IN", "Backbone", "as_maps", "create_backbone", "fingerprint"]

logger = logging.getLogger(__name__)


def create_backbone(
    name: str,
    image_size: int | None = None,
    *,
    pretrained: bool = True,
    weights: Path | None = None,
    blueprint: dict[str, Any] | None = None,
    pooled_output: bool = True,
    module: nn.Module | None = None,
) -> Backbone:
    """Build a model with its published weights, with those in a file, or with random ones.

    A stored run has a `blueprint`, and `module` is the user's own that it was trained on.
    """
    name, pretrained = name.removeprefix("timm/"), pretrained and weights is None
    own = is_own(name) if blueprint is None else "own" in blueprint
    if module is not None and not own:
        raise TcplError(f"This run's backbone is '{name}', which needs no module. Leave out backbone=.")
    described = {} if weights is None else input_config(weights)
    if "input_size" in described:
        image_size = from_config(described, image_size).size
    if not own:
        build = partial(_network, name, image_size, pretrained, blueprint)
    else:
        build = partial(_own_module, name, image_size, pretrained, (blueprint or {}).get("timm"), module)
    network, can_pool = (build(None), True) if weights is None else load_weights(weights, name, build)
    if pooled_output and not can_pool:
        logger.warning("%s lacks the pooling layers of '%s', so the mean of the patches is used.", weights, name)
    if own and not is_timm(network):
        network = OwnNetwork(network, name, image_size)
    network.pretrained_cfg = network.pretrained_cfg | described  # type: ignore[assignment, operator]
    backbone = Backbone(network, pooled_output and can_pool, image_size)
    image_size = backbone.preprocessing.size
    if (own or is_hugging_face(name)) and blueprint is None:  # a stored run opens as it was trained
        check_maps(backbone, name, image_size, trusted=own)
    if own:
        backbone.blueprint = blueprint or {"own": True, "timm": _name_in_timm(backbone, image_size)}
    return backbone


def _own_module(
    name: str,
    image_size: int | None,
    pretrained: bool,
    twin: str | None,
    module: nn.Module | None,
    tensors: Tensors | None,
) -> nn.Module:
    if twin is not None and module is None:
        return _timm_network(twin, image_size, False, None)
    return own_module(name, pretrained, module)


@torch.random.fork_rng(devices=[])
def _name_in_timm(backbone: Backbone, image_size: int) -> str | None:
    """The name by which timm builds this same function, if there is one. The run then opens without the module."""
    if is_timm(network := backbone.network):
        with suppress(KeyError, TcplError, RuntimeError, AssertionError):
            twin = Backbone(_timm_network(name := network.pretrained_cfg["architecture"], image_size, False, None))
            twin.load_state_dict(backbone.state_dict())
            if repr(twin) == repr(backbone) and alike(twin.sample(image_size), backbone.sample(image_size)):
                return name
    return None


def _network(
    name: str, image_size: int | None, pretrained: bool, blueprint: dict[str, Any] | None, tensors: Tensors | None
) -> nn.Module:
    if name in BUILT_IN:
        return BUILT_IN[name]()
    if is_hugging_face(name):
        return HuggingFaceNetwork(name, image_size, pretrained, blueprint)
    with naming_missing_weights(name, "pass a file with --weights"):
        return _timm_network(name, image_size, pretrained, tensors)


def _timm_network(name: str, image_size: int | None, pretrained: bool, tensors: Tensors | None) -> nn.Module:
    import timm

    # A prefix such as "hf-hub:" would let a stored run choose what is downloaded.
    if ":" in name or not timm.is_model(name):
        known = timm.list_models() + timm.list_pretrained()
        raise TcplError(f"timm has no backbone named '{name}'.{suggestion(name, known)}")
    arguments: dict[str, Any] = {"num_classes": 0, "pretrained": pretrained or bool(tensors)}
    if tensors:
        # With a classifier to drop, timm reports what does not fit instead of raising.
        arguments["pretrained_cfg_overlay"] = {"state_dict": tensors, "custom_load": False, "num_classes": 1}
    if image_size and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        arguments["img_size"] = image_size
    network = timm.create_model(name, **arguments)
    network.pretrained_cfg.pop("state_dict", None)
    return network
