"""Any timm or Hugging Face vision model as a function from images to feature maps (B, D, H, W)."""

import hashlib
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tcpl_plugin.backbones.hugging_face import HuggingFaceNetwork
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


def as_maps(output: Tensor, network: nn.Module) -> Tensor:
    """Lay a network's vectors, tokens or channels-last maps out as (B, D, H, W)."""
    if output.ndim == 2:
        return output[:, :, None, None]
    if output.ndim == 3:
        patches = output[:, getattr(network, "num_prefix_tokens", 0) :]
        side = math.isqrt(patches.shape[1])
        if side * side != patches.shape[1]:
            raise TcplError("This backbone's tokens are not a square grid of patches. Choose another --backbone.")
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
    from_timm = name != SMALL_CNN and "/" not in name
    if weights is not None and not from_timm:
        raise TcplError(f"--weights takes a timm model's file, and '{name}' is not a timm model. Leave it out.")
    if weights is not None and not weights.is_file():
        raise TcplError(f"The weights file {weights} does not exist. Check --weights.")
    if name == SMALL_CNN:
        return Backbone(_SmallCnn())
    try:
        if from_timm:
            return Backbone(_timm_network(name, image_size, pretrained, weights))
        return Backbone(HuggingFaceNetwork(name, pretrained, blueprint))
    except TcplError:
        raise
    except Exception as error:  # both libraries pass on whatever their hub client or file reader raises
        cause = " ".join(str(error).split())[:300]
        if weights is not None:
            raise TcplError(f"{weights} does not hold weights for '{name}'; check --backbone. ({cause})") from error
        mend = "pass a file with --weights" if from_timm else "check its name, or give the folder that holds it"
        raise TcplError(f"Could not get the weights of '{name}'; {mend}. ({cause})") from error


def _timm_network(name: str, image_size: int, pretrained: bool, weights: Path | None) -> nn.Module:
    import timm

    # A prefix such as "hf-hub:" would let a stored run choose what is downloaded.
    if ":" in name or not timm.is_model(name):
        known = timm.list_models() + timm.list_pretrained()
        raise TcplError(f"timm has no backbone named '{name}'.{suggestion(name, known)}")
    arguments: dict[str, Any] = {"num_classes": 0, "pretrained": pretrained or weights is not None}
    if weights is not None:
        arguments["pretrained_cfg_overlay"] = {"file": str(weights), "custom_load": False}
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        arguments["img_size"] = image_size
    return timm.create_model(name, **arguments)


def fingerprint(module: nn.Module) -> str:
    """A digest of a module's structure and of every weight."""
    digest = hashlib.sha256(repr(module).encode())
    for tensor in module.state_dict().values():
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
