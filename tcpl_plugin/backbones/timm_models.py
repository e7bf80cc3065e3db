"""timm's models, by name, with their published weights or a checkpoint's."""

import inspect
from functools import partial
from typing import Any

import torch

from tcpl_plugin.backbones.checkpoint import Tensors
from tcpl_plugin.backbones.hub import naming_missing_weights
from tcpl_plugin.backbones.layout import UnpooledTimm
from tcpl_plugin.backbones.request import Built, Request
from tcpl_plugin.backbones.weights import load_weights, widths
from tcpl_plugin.utils.errors import TcplError, suggestion

# We choose these ourselves.
_OURS = ("num_classes", "in_chans", "img_size")


def build_timm(request: Request) -> Built:
    checkpoint = request.checkpoint
    arguments = (request.blueprint or {}).get("arguments", {}) if checkpoint is None else checkpoint.arguments
    arguments = {key: value for key, value in arguments.items() if key not in _OURS}
    blueprint = {"arguments": arguments} if arguments else None
    create = partial(timm_network, request.name, request.image_size, arguments)
    if (request.blueprint or {}).get("unpooled"):
        return Built(UnpooledTimm(create()), request.blueprint)
    if checkpoint is None:
        return Built(create(pretrained=request.pretrained), blueprint)
    loaded = load_weights(checkpoint, request.name, create(), rebuild=lambda tensors: create(tensors=tensors))
    classifier, last_layers = None, widths(loaded.rest)
    if not checkpoint.run_card and request.class_count and request.class_count in last_layers.values():
        with torch.random.fork_rng(devices=[]):
            classifier = model if loaded.fill(model := create(classes=request.class_count)) else None
    return Built(loaded.network, blueprint, loaded.can_pool, classifier, last_layers)


def timm_network(
    name: str,
    image_size: int | None,
    arguments: dict[str, Any],
    *,
    pretrained: bool = False,
    tensors: Tensors | None = None,
    classes: int = 0,
) -> Any:
    """With published weights, with `tensors` as timm converts them, or with random weights."""
    import timm

    # A prefix such as "hf-hub:", or one of the loader's own arguments, would let a file choose what is loaded.
    if ":" in name or not timm.is_model(name):
        known = timm.list_models() + timm.list_pretrained()
        raise TcplError(f"timm has no backbone named '{name}'.{suggestion(name, known)}")
    of_the_loader = inspect.signature(timm.create_model).parameters
    if refused := [key for key in arguments if key in of_the_loader or key.startswith("pretrained")]:
        raise TcplError(f"The model_args of '{name}' must describe its architecture, and '{refused[0]}' does not.")
    arguments = arguments | {"num_classes": classes, "pretrained": pretrained or bool(tensors)}
    if tensors:
        # With a classifier to drop, timm reports what does not fit instead of raising.
        arguments["pretrained_cfg_overlay"] = {"state_dict": tensors, "custom_load": False, "num_classes": 1}
    with naming_missing_weights(name, "pass a file with --weights"):
        if image_size and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            arguments["img_size"] = image_size
        network = timm.create_model(name, **arguments)
    network.pretrained_cfg.pop("state_dict", None)
    return network
