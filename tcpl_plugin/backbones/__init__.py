"""Any timm or Hugging Face vision model as a function from images to feature maps (B, D, H, W)."""

import hashlib
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tcpl_plugin.backbones.hugging_face import HuggingFaceNetwork
from tcpl_plugin.backbones.weights import Tensors, load_weights
from tcpl_plugin.errors import TcplError, flag, suggestion


class Backbone(nn.Module):
    """A network without its classifier. `mean` and `std` are the input statistics its weights expect."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.out_features: int = network.num_features
        self.mean: tuple[float, ...] = tuple(network.pretrained_cfg["mean"])
        self.std: tuple[float, ...] = tuple(network.pretrained_cfg["std"])
        self.blueprint: dict[str, Any] | None = getattr(network, "blueprint", None)

    def forward(self, images: Tensor) -> Tensor:
        return as_maps(self.network.forward_features(images), self.network)


class _SmallCnn(nn.Sequential):
    """Five convolutions with a stride of 4 in all, for tiny images such as digits. It has no pretrained weights."""

    num_features = 96

    def __init__(self) -> None:
        layers: list[nn.Module] = []
        for before, after, stride in [(3, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, self.num_features, 1)]:
            layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
        super().__init__(*layers)
        self.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.5,) * 3}

    forward_features = nn.Sequential.forward


class _Dtn(nn.Sequential):
    """The digit network of CyCADA (Hoffman et al., 2018) for 32 pixels, with each layer where tllib has it."""

    num_features = 512

    def __init__(self) -> None:
        layers: list[nn.Module] = []
        for before, after, rate in [(3, 64, 0.1), (64, 128, 0.3), (128, 256, 0.5)]:
            layers += [nn.Conv2d(before, after, 5, 2, 2), nn.BatchNorm2d(after), nn.Dropout2d(rate), nn.ReLU()]
        layers += [nn.Flatten(), nn.Linear(4096, self.num_features), nn.BatchNorm1d(self.num_features)]
        super().__init__(*layers, nn.ReLU(), nn.Dropout())
        self.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.5,) * 3}

    forward_features = nn.Sequential.forward


BUILT_IN: dict[str, type[nn.Module]] = {"small-cnn": _SmallCnn, "dtn": _Dtn}


def as_maps(output: Tensor, network: nn.Module) -> Tensor:
    """Lay a network's vectors, tokens or channels-last maps out as (B, D, H, W)."""
    if output.ndim == 2:
        return output[:, :, None, None]
    if output.ndim == 3:
        patches = output[:, getattr(network, "num_prefix_tokens", 0) :]
        side = math.isqrt(patches.shape[1])
        if side * side != patches.shape[1]:
            raise TcplError(
                f"This backbone's tokens are not a square grid of patches. Choose another {flag('--backbone')}."
            )
        return patches.unflatten(1, (side, side)).permute(0, 3, 1, 2)
    return output.permute(0, 3, 1, 2) if getattr(network, "output_fmt", "NCHW") == "NHWC" else output


def create_backbone(
    name: str,
    image_size: int,
    *,
    pretrained: bool = True,
    weights: Path | None = None,
    blueprint: dict[str, Any] | None = None,
) -> Backbone:
    """Build a model with its published weights, with those in a file, or with random ones."""
    name = name.removeprefix("timm/")
    build = partial(_network, name, image_size, pretrained and weights is None, blueprint)
    return Backbone(build(None) if weights is None else load_weights(weights, name, build))


def _network(
    name: str, image_size: int, pretrained: bool, blueprint: dict[str, Any] | None, tensors: Tensors | None
) -> nn.Module:
    if name in BUILT_IN:
        return BUILT_IN[name]()
    try:
        if "/" in name:
            return HuggingFaceNetwork(name, pretrained, blueprint)
        return _timm_network(name, image_size, pretrained, tensors)
    except TcplError:
        raise
    except Exception as error:  # both libraries pass on whatever their hub client raises
        cause = " ".join(str(error).split())[:300]
        mend = "check its name, or give the folder that holds it" if "/" in name else "pass a file with --weights"
        raise TcplError(f"Could not get the weights of '{name}'; {mend}. ({cause})") from error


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


def fingerprint(module: nn.Module) -> str:
    """A digest of a module's structure and of every weight."""
    digest = hashlib.sha256(repr(module).encode())
    for tensor in module.state_dict().values():
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
