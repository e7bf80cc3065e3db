"""Finding out by trial what a network takes and gives, and wrapping it to behave as timm's do."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.backbones.hub import in_brief
from tcpl_plugin.utils.errors import TcplError, flag
from tcpl_plugin.utils.features import as_grey, as_maps

logger = logging.getLogger(__name__)

# By how much a change must show more in its own quarter of the maps than in another. Shuffled cells give about 1.
LEAST_CONTRAST = 1.2
# Padded convolutions shift a smaller grid by too large a share of the image to tell.
SMALLEST_TELLING_GRID = 4


class WrappedNetwork(nn.Module):
    """A network that is not timm's, with the two attributes of timm's that `Backbone` reads."""

    pretrained_cfg: dict[str, Any]
    num_features: int

    def outputs(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Maps (B, D, H, W), and pooled vectors if it has its own."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        return self.outputs(images)[0]


class UnpooledTimm(WrappedNetwork):
    """A timm model as tllib's scripts build it. Any layers of its head but the classifier apply to each cell."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        network.reset_classifier(0, "")
        self.module, self.pretrained_cfg = network, network.pretrained_cfg
        self.num_features = getattr(network, "head_hidden_size", network.num_features)

    def outputs(self, images: Tensor) -> tuple[Tensor, None]:
        return as_maps(self.module(images), self.module), None


def accept_rgb(network: nn.Module) -> None:
    """A run reads RGB images. A network whose first layer takes one channel is given their grey values."""
    first = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is not None and first.in_channels == 1 and _grey_inputs not in first._forward_pre_hooks.values():
        first.register_forward_pre_hook(_grey_inputs)


def _grey_inputs(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return as_grey(inputs[0])


def noise_image(size: int, seed: int = 0) -> Tensor:
    return torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(seed))


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Run a block in eval mode and without gradients. Each part then gets its own mode back."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, mode in modes:
            part.training = mode


def trial(network: nn.Module, name: str, images: Tensor) -> Tensor:
    """The network's output, or an error that names it."""
    try:
        with in_eval_mode(network):
            return network(images)
    except TcplError:
        raise
    except Exception as error:
        channels = next((layer.in_channels for layer in network.modules() if isinstance(layer, nn.Conv2d)), 3)
        fix = f"Change --image-size, or choose another {flag('--backbone')}."
        if channels not in (1, 3):
            fix = f"Images come as RGB, and its first layer takes {channels} channels."
        raise TcplError(
            f"'{name}' gives no features for a {images.shape[-1]}-pixel image. {fix} "
            f"({type(error).__name__}: {in_brief(error)})"
        ) from error


def map_shape(network: nn.Module, name: str, size: int) -> torch.Size:
    return trial(network, name, noise_image(size)).shape[1:]


def check_maps(network: nn.Module, name: str, size: int, trusted: bool = False) -> None:
    """Refuse maps that would make the cache or the evidence wrong. The order of `trusted` ones is only questioned."""
    image, fix = noise_image(size), f"Choose another {flag('--backbone')}."
    maps = trial(network, name, image)
    if not torch.allclose(trial(network, name, image), maps, rtol=1e-4, atol=1e-4 * float(maps.abs().mean())):
        raise TcplError(f"'{name}' does not give the same features twice for one image. {fix}")
    if min(maps.shape[2:]) >= SMALLEST_TELLING_GRID and _contrast(network, name, image, maps) < LEAST_CONTRAST:
        if not trusted:
            raise TcplError(f"'{name}' does not give a grid of patches in the image's order. {fix}")
        logger.warning("The cells of '%s' do not seem to be in the image's order, so boxes may mislead.", name)


def _contrast(network: nn.Module, name: str, image: Tensor, maps: Tensor) -> float:
    """Paint over each quarter of the image, and compare the change in that quarter of the maps with the others."""
    half, effects = image.shape[-1] // 2, []
    for rows, columns in product([slice(half), slice(half, None)], repeat=2):
        painted = image.clone()
        painted[..., rows, columns] = torch.tensor([2.0, -2.0, 1.0])[:, None, None]
        change = (_directions(trial(network, name, painted)) - _directions(maps)).square().sum(1)
        effects.append(F.adaptive_avg_pool2d(change, 2).flatten())
    return min(
        float((effects[a][a] * effects[b][b] / (effects[a][b] * effects[b][a])).sqrt())
        for a, b in combinations(range(4), 2)
    )


def _directions(maps: Tensor) -> Tensor:
    """A few cells of a large transformer have norms that would drown the rest."""
    return F.normalize(maps.double(), dim=1, eps=1e-300)
