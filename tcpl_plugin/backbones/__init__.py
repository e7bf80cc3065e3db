"""A timm model, a Hugging Face model or a user's own as a function from images to feature maps and a pooled vector."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tcpl_plugin.backbones.backbone import Backbone, OwnClassifier, alike, fingerprint
from tcpl_plugin.backbones.hub import is_hugging_face
from tcpl_plugin.backbones.hugging_face import build_hugging_face
from tcpl_plugin.backbones.own import build_own, is_own, is_timm
from tcpl_plugin.backbones.preprocessing import from_config
from tcpl_plugin.backbones.probing import check_maps
from tcpl_plugin.backbones.timm_models import BUILT_IN, Request, build_built_in, build_timm, timm_network
from tcpl_plugin.backbones.weights import Checkpoint
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.progress import announce

__all__ = ["BUILT_IN", "Backbone", "create_backbone", "fingerprint"]

logger = logging.getLogger(__name__)

IMAGENET_CLASSES = (1000, 1001)


def create_backbone(
    name: str,
    image_size: int | None = None,
    *,
    pretrained: bool = True,
    weights: Path | None = None,
    blueprint: dict[str, Any] | None = None,
    pooled_output: bool = True,
    module: nn.Module | None = None,
    class_count: int | None = None,
) -> Backbone:
    """Build a backbone with its published weights, with those in a file, or with random ones.

    Args:
        name: A timm model's, a Hugging Face model's (with a slash), a built-in one's or a registered one's.
        image_size: The side of its input. By default, the model's own.
        pretrained: Whether to download the published weights, if no `weights` are given.
        weights: A checkpoint, a model's folder or a run.
        blueprint: A stored run's `Backbone.blueprint`, from which the architecture is rebuilt.
        pooled_output: Whether to pool as the model does, or else by the mean of the patches.
        module: The user's module that a stored run was trained on.
        class_count: The number of the source's classes. A classifier with as many outputs becomes `own_classifier`.
    """
    name = name.removeprefix("timm/")
    checkpoint = None if weights is None else Checkpoint(weights)
    own = is_own(name) if blueprint is None else "own" in blueprint
    if module is not None and not own:
        raise TcplError(f"This run's backbone is '{name}', which needs no module. Leave out backbone=.")
    described = {} if checkpoint is None else checkpoint.input_config
    if "input_size" in described:
        image_size = from_config(described, image_size).size
    request = Request(name, image_size, pretrained and weights is None, checkpoint, blueprint, class_count)
    if own:
        built = build_own(request, module)
    elif name in BUILT_IN:
        built = build_built_in(request)
    else:
        built = (build_hugging_face if is_hugging_face(name) else build_timm)(request)
    if pooled_output and not built.can_pool:
        logger.warning("%s lacks the pooling layers of '%s', so the mean of the patches is used.", weights, name)
    built.network.pretrained_cfg = built.network.pretrained_cfg | described
    backbone = Backbone(built.network, pooled_output and built.can_pool, image_size)
    backbone.blueprint = built.blueprint
    backbone.own_classifier = None if built.classifier is None else OwnClassifier(built.classifier)
    if blueprint is None:  # a stored run opens as it was trained
        if built.classifier is None and built.last_layers:
            _say_why_unused(request, built.last_layers)
        if own or is_hugging_face(name):
            check_maps(backbone, name, backbone.preprocessing.size, trusted=own)
        if own and built.blueprint is not None:
            built.blueprint["timm"] = _name_in_timm(backbone)
    return backbone


def _say_why_unused(request: Request, layers: dict[str, int]) -> None:
    """No classifier is dropped in silence. `layers` has the outputs of each layer after the backbone."""
    origin = request.checkpoint.path if request.checkpoint else f"'{request.name}'"
    outputs = list(layers.values())
    if request.checkpoint is not None and request.checkpoint.run_card:
        announce(f"Only the backbone of {origin} is used. To go on from its classifier, give --from.")
    elif request.class_count in outputs:
        logger.warning(
            "The classifier of %s cannot be the baseline, since '%s' has no place for its layers (%s). "
            "In Python, build the whole model and pass it as backbone=.",
            *(origin, request.name, ", ".join(layers)),
        )
    elif len(outputs) > 1:
        announce(f"The {len(outputs)} layers after the backbone in {origin} are not used.")
    elif request.class_count is None or outputs[0] in IMAGENET_CLASSES:
        announce(f"The {outputs[0]}-class classifier of {origin} is not used.")
    else:
        logger.warning(
            "The classifier of %s has %d outputs and the source has %d classes, so it cannot be the baseline.",
            *(origin, outputs[0], request.class_count),
        )


@torch.random.fork_rng(devices=[])
def _name_in_timm(backbone: Backbone) -> str | None:
    """The name by which timm builds this same function, if there is one. The run then opens without the module."""
    network = backbone.network
    if is_timm(network):
        with suppress(KeyError, TcplError, RuntimeError, AssertionError):
            name, size = network.pretrained_cfg["architecture"], backbone.preprocessing.size
            twin = Backbone(timm_network(name, size, {}), image_size=size)
            twin.load_state_dict(backbone.state_dict())
            if repr(twin) == repr(backbone) and alike(twin.sample(size), backbone.sample(size)):
                return name
    return None
