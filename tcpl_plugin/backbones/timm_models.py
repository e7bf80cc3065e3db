"""Networks by name: timm's, and two small ones for digits, which no library has."""

import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from tcpl_plugin.backbones.hub import naming_missing_weights
from tcpl_plugin.backbones.probing import UnpooledTimm, accept_rgb
from tcpl_plugin.backbones.weights import Checkpoint, Tensors, load_weights, widths
from tcpl_plugin.utils.errors import TcplError, suggestion

# We choose these ourselves.
_OURS = ("num_classes", "in_chans", "img_size")

_INPUT = {"input_size": (3, 32, 32), "crop_mode": "squash", "interpolation": "bilinear", "mean": 0.5, "std": 0.5}


class Request(NamedTuple):
    """The arguments of `create_backbone`."""

    name: str
    image_size: int | None
    pretrained: bool
    checkpoint: Checkpoint | None
    blueprint: dict[str, Any] | None
    class_count: int | None


class Built(NamedTuple):
    network: Any
    """Without a classifier: a timm model, or a `WrappedNetwork`."""
    blueprint: dict[str, Any] | None = None
    can_pool: bool = True
    """False if its pooling layers have random weights."""
    classifier: nn.Module | None = None
    """The user's whole model, from images to logits, if it has one output for each class."""
    last_layers: dict[str, int] | None = None
    """The number of outputs of each layer that came after the backbone."""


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
            model = create(classes=request.class_count)
            classifier = model if loaded.fill(model) else None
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
    refused = [key for key in arguments if key in of_the_loader or key.startswith("pretrained")]
    if refused:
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


class _SmallCnn(nn.Sequential):
    """Five convolutions with a stride of 4 in all."""

    num_features, forward_features = 96, nn.Sequential.forward

    def __init__(self) -> None:
        super().__init__()
        for before, after, stride in [(3, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, self.num_features, 1)]:
            self.extend([nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()])


class _Dtn(nn.Sequential):
    """The digit network of CyCADA (Hoffman et al., 2018) for 32 pixels, with each layer where tllib has it."""

    num_features, forward_features = 512, nn.Sequential.forward

    def __init__(self) -> None:
        super().__init__()
        for before, after, rate in [(3, 64, 0.1), (64, 128, 0.3), (128, 256, 0.5)]:
            self.extend([nn.Conv2d(before, after, 5, 2, 2), nn.BatchNorm2d(after), nn.Dropout2d(rate), nn.ReLU()])
        self.extend([nn.Flatten(), nn.Linear(4096, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout()])


class _LeNet(nn.Sequential):
    """LeCun et al.'s (1998), for one channel of 28 pixels, with each layer where tllib has it."""

    num_features, forward_features = 500, nn.Sequential.forward

    def __init__(self) -> None:
        super().__init__()
        self.extend([nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.ReLU()])
        self.extend([nn.Conv2d(20, 50, 5), nn.Dropout2d(), nn.MaxPool2d(2), nn.ReLU()])
        self.extend([nn.Flatten(), nn.Linear(800, self.num_features), nn.ReLU(), nn.Dropout()])
        accept_rgb(self)


BUILT_IN: dict[str, type[nn.Module]] = {"small-cnn": _SmallCnn, "dtn": _Dtn, "lenet": _LeNet}


def build_built_in(request: Request) -> Built:
    network = BUILT_IN[request.name]()
    vars(network)["pretrained_cfg"] = _INPUT | ({"input_size": (3, 28, 28)} if request.name == "lenet" else {})
    rest = {} if request.checkpoint is None else load_weights(request.checkpoint, request.name, network).rest
    return Built(network, last_layers=widths(rest))
