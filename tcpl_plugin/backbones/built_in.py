"""Small networks for digits, which no library has."""

from torch import nn

from tcpl_plugin.backbones.request import Built, Request
from tcpl_plugin.backbones.weights import load_weights

_INPUT = {
    "input_size": (3, 32, 32),
    "crop_mode": "squash",
    "interpolation": "bilinear",
    "mean": (0.5,) * 3,
    "std": (0.5,) * 3,
}


class _SmallCnn(nn.Sequential):
    """Five convolutions with a stride of 4 in all, for tiny images such as digits. It has no pretrained weights."""

    num_features = 96

    def __init__(self) -> None:
        layers: list[nn.Module] = []
        for before, after, stride in [(3, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, self.num_features, 1)]:
            layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
        super().__init__(*layers)
        self.pretrained_cfg = dict(_INPUT)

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
        self.pretrained_cfg = dict(_INPUT)

    forward_features = nn.Sequential.forward


BUILT_IN: dict[str, type[nn.Module]] = {"small-cnn": _SmallCnn, "dtn": _Dtn}


def build_built_in(request: Request) -> Built:
    network = BUILT_IN[request.name]()
    if request.checkpoint is not None:
        request.pass_over(load_weights(request.checkpoint, request.name, network).rest)
    return Built(network)
