"""Any timm model as a function from images to feature maps (B, D, H, W)."""

import hashlib
import math
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from tcpl_plugin.errors import TcplError, suggestion

SMALL_CNN = "small-cnn"


class Backbone(nn.Module):
    """A network without its classifier. `mean` and `std` are the input statistics its weights expect."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.out_features: int = network.num_features
        self.mean: tuple[float, ...] = tuple(network.pretrained_cfg["mean"])
        self.std: tuple[float, ...] = tuple(network.pretrained_cfg["std"])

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


def as_maps(output: Tensor, network: nn.Module) -> Tensor:
    """Lay a network's vectors, tokens or channels-last maps out as (B, D, H, W)."""
    if output.ndim == 2:
        return output[:, :, None, None]
    if output.ndim == 3:
        patches = output[:, getattr(network, "num_prefix_tokens", 0) :]
        side = math.isqrt(patches.shape[1])
        return patches.unflatten(1, (side, side)).permute(0, 3, 1, 2)
    return output.permute(0, 3, 1, 2) if getattr(network, "output_fmt", "NCHW") == "NHWC" else output


def create_backbone(name: str, image_size: int, *, pretrained: bool = True, weights: Path | None = None) -> Backbone:
    """Build a timm model with its published weights, with those in a file, or with random ones."""
    if name == SMALL_CNN:
        if weights is not None:
            raise TcplError(f"'{SMALL_CNN}' always starts from random weights. Leave out --weights.")
        return Backbone(_SmallCnn())
    # A prefix such as "hf-hub:" would let a stored run choose what is downloaded.
    if ":" in name or not timm.is_model(name):
        known = timm.list_models() + timm.list_pretrained()
        raise TcplError(f"timm has no backbone named '{name}'.{suggestion(name, known)}")
    if weights is not None and not weights.is_file():
        raise TcplError(f"The weights file {weights} does not exist. Check --weights.")
    arguments: dict[str, Any] = {"num_classes": 0, "pretrained": pretrained or weights is not None}
    if weights is not None:
        arguments["pretrained_cfg_overlay"] = {"file": str(weights), "custom_load": False}
    try:
        if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            arguments["img_size"] = image_size
        return Backbone(timm.create_model(name, **arguments))
    except Exception as error:  # timm passes on whatever its hub client or file reader raises
        cause = " ".join(str(error).split())[:300]
        if weights is not None:
            raise TcplError(f"{weights} does not hold weights for '{name}'; check --backbone. ({cause})") from error
        raise TcplError(f"Could not get the weights of '{name}'; pass a file with --weights. ({cause})") from error


def fingerprint(module: nn.Module) -> str:
    """A digest of a module's structure and of every weight."""
    digest = hashlib.sha256(repr(module).encode())
    for tensor in module.state_dict().values():
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
