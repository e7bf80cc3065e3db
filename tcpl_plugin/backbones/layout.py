"""Networks that take or give something else than timm's do."""

from typing import Any

from torch import Tensor, nn

from tcpl_plugin.utils.features import as_grey, as_maps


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
