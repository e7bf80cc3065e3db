"""Users' own networks. A run stores their weights and never their code, so opening it needs that code again."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tcpl_plugin.backbones.preprocessing import TORCHVISION, from_config
from tcpl_plugin.backbones.probing import WrappedNetwork, accept_rgb, in_eval_mode, map_shape, noise_image
from tcpl_plugin.backbones.timm_models import Built, Request, timm_network
from tcpl_plugin.backbones.weights import load_weights, widths
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.features import as_maps
from tcpl_plugin.utils.options import Registry

Builder = Callable[[bool], nn.Module]
"""Told whether to load its pretrained weights."""

BACKBONES = Registry[Builder]()
GIVEN: dict[str, nn.Module] = {}
"""The last module of each class that `train` was given in this process."""
GIVEN_PREFIX = "module:"

Taps = dict[str, str]
"""The names of layers: the linear `classifier`, and if there is one, that of the `maps` whose mean it reads."""


def name_of(backbone: Any) -> Any:
    """Settings hold only names, so a module gets one. Anything else stays as it is."""
    if not isinstance(backbone, nn.Module):
        return backbone
    name = GIVEN_PREFIX + type(backbone).__name__
    GIVEN[name] = backbone
    return name


def is_own(name: str) -> bool:
    return name.startswith(GIVEN_PREFIX) or name in BACKBONES


def is_timm(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in ("forward_head", "reset_classifier", "pretrained_cfg"))


def build_own(request: Request, given: nn.Module | None) -> Built:
    """From a copy, so that training leaves the user's module as it is. `given` is for opening a stored run."""
    blueprint = request.blueprint or {"own": True}
    can_pool = True
    last_layers = {}
    if given is None and blueprint.get("timm"):
        return Built(timm_network(blueprint["timm"], request.image_size, {}), blueprint)
    module: Any = copy.deepcopy(_module_named(request.name, request.pretrained, given)).to("cpu", torch.float32)
    accept_rgb(module)
    if request.checkpoint is not None:
        loaded = load_weights(request.checkpoint, request.name, module)
        can_pool, last_layers = loaded.can_pool, widths(loaded.rest)
    if is_timm(module):
        outputs = module.num_classes if can_pool else 0
        classifier = copy.deepcopy(module) if outputs == request.class_count else None
        module.reset_classifier(0)
        can_pool = can_pool or loaded.can_pool  # now that the classifier does not count
        return Built(module, blueprint, can_pool, classifier, {"classifier": outputs} if outputs else last_layers)

    network = OwnNetwork(module, request.name, request.image_size)
    classifier = None
    if request.blueprint is None:
        outputs, taps = find_classifier(module, network.image_size)
        fits = outputs == request.class_count
        if can_pool and (taps or fits):
            last_layers = {"classifier": outputs}
            classifier = Logits(copy.deepcopy(module), network.image_size) if fits else None
        # Any other last layer may as well give an embedding, which is then the features.
        if taps and (fits or type(module).__module__.startswith("torchvision.models")):
            blueprint["taps"] = taps
    if "taps" in blueprint:
        network = OwnNetwork(module, request.name, request.image_size, blueprint["taps"])
    return Built(network, blueprint, can_pool or "taps" in blueprint, classifier, last_layers)


def _module_named(name: str, pretrained: bool, given: nn.Module | None) -> nn.Module:
    module: Any = GIVEN.get(name) if given is None else given
    if module is None and name not in BACKBONES:
        raise TcplError(f"The backbone '{name}' is a user's own, and a run holds no code. {how_to_bring(name)}")
    module = BACKBONES[name](pretrained) if module is None else module
    if not isinstance(module, nn.Module) or next(module.parameters(), None) is None:
        raise TcplError(f"A backbone must be an nn.Module with weights, and '{name}' is {module!r}.")
    if hasattr(module, "base_model_prefix"):
        raise TcplError(
            f"'{name}' is a Hugging Face model, whose image processor is needed too. Save both to one folder with "
            "save_pretrained, and give that folder's path as the backbone."
        )
    return module


def how_to_bring(name: str) -> str:
    if name.startswith(GIVEN_PREFIX):
        return (
            f"In Python, build the same {name.removeprefix(GIVEN_PREFIX)} and pass it as backbone= to "
            "tcpl_plugin.load or tcpl_plugin.train."
        )
    return f"First import the code that calls register_backbone('{name}', ...), or install its package."


class OwnNetwork(WrappedNetwork):
    """A module from images to maps, tokens, vectors, or a pair of maps or tokens and pooled vectors.

    With `taps`, the module is a whole classifier, and its features are read from inside it.
    """

    def __init__(self, module: nn.Module, name: str, image_size: int | None, taps: Taps | None = None) -> None:
        super().__init__()
        self.module, self._name, self._tapped = module, name, None
        if taps is not None:
            try:
                self._tapped = Tapped(module, taps)
                module.get_submodule(taps["classifier"]).requires_grad_(False)
            except AttributeError as error:
                raise TcplError(f"The run was trained on another '{name}': {error}. {how_to_bring(name)}") from error
        self.pretrained_cfg = TORCHVISION | getattr(module, "pretrained_cfg", {})
        self.image_size = from_config(self.pretrained_cfg, image_size).size
        self.num_features = map_shape(self, name, self.image_size)[0]

    def outputs(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        output = (self._tapped or self.module)(images.contiguous())  # channels-last would break a `.view` in it
        maps, pooled = output if isinstance(output, tuple) and len(output) == 2 else (output, None)
        if not (isinstance(maps, Tensor) and 2 <= maps.ndim <= 4 and maps.shape[0] == images.shape[0]):
            found = tuple(maps.shape) if isinstance(maps, Tensor) else f"a {type(maps).__name__}"
            raise TcplError(
                f"'{self._name}' gives {found} for images {tuple(images.shape)}. It must give maps (B, D, H, W), "
                "tokens (B, N, D), vectors (B, D), or a tuple of maps and pooled vectors."
            )
        maps = as_maps(maps, self.module)
        if pooled is not None and getattr(pooled, "shape", None) != maps.shape[:2]:
            raise TcplError(f"The second output of '{self._name}' must be pooled vectors (B, {maps.shape[1]}).")
        return maps, pooled


def find_classifier(module: nn.Module, size: int) -> tuple[int, Taps]:
    """By trial: the width of the module's output (0 if it is no vector), and its taps if a linear layer made it."""
    linear: list[tuple[str, Tensor, Tensor]] = []
    maps: list[tuple[str, Tensor]] = []

    def note(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(layer, nn.Linear):
            linear.append((name, inputs[0], output))
        elif isinstance(output, Tensor) and output.ndim == 4 and output[0, 0].numel() > 1:
            maps.append((name, output))

    with ExitStack() as hooks, in_eval_mode(module):
        for name, layer in module.named_modules():
            hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        output = module(noise_image(size))
    if not isinstance(output, Tensor) or output.ndim != 2:
        return 0, {}
    if not linear or linear[-1][2].shape != output.shape:
        return output.shape[1], {}
    name, pooled, _ = linear[-1]
    taps = {"classifier": name}
    if maps and (mean := maps[-1][1].mean((2, 3))).shape == pooled.shape and torch.allclose(mean, pooled, 1e-4, 1e-6):
        taps["maps"] = maps[-1][0]
    return output.shape[1], taps


class Tapped:
    """Runs the module, and gives the maps, or failing those the vectors, that its classifier reads."""

    def __init__(self, module: nn.Module, taps: Taps) -> None:
        self._module, self._seen = module, dict[str, Tensor]()
        self._reads_maps = "maps" in taps
        module.get_submodule(taps.get("maps", taps["classifier"])).register_forward_hook(self._note)

    def __call__(self, images: Tensor) -> Tensor:
        self._module(images)
        return self._seen.pop("features")

    def _note(self, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        self._seen["features"] = output if self._reads_maps else inputs[0]


class Logits(nn.Module):
    """The module's output, or the logarithm of that if the module ends in a softmax."""

    def __init__(self, module: nn.Module, size: int) -> None:
        super().__init__()
        with in_eval_mode(module):
            output = module(noise_image(size))
        self.module = module
        self._gives_probabilities = bool(output.min() >= 0 and (output.sum() - 1).abs() < 1e-5)

    def forward(self, images: Tensor) -> Tensor:
        output = self.module(images.contiguous())
        return output.clamp(min=torch.finfo(output.dtype).tiny).log() if self._gives_probabilities else output
