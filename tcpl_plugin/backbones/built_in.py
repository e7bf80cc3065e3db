"""Small networks for digits, which no library has. They have no pretrained weights."""

from torch import nn

from tcpl_plugin.backbones.layout import accept_rgb
from tcpl_plugin.backbones.request import Built, Request
from tcpl_plugin.backbones.weights import load_weights, widths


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
_INPUT = {"input_size": (3, 32, 32), "crop_mode": "squash", "interpolation": "bilinear", "mean": 0.5, "std": 0.5}


def build_built_in(request: Request) -> Built:
    network = BUILT_IN[request.name]()
    vars(network)["pretrained_cfg"] = _INPUT | ({"input_size": (3, 28, 28)} if request.name == "lenet" else {})
    rest = {} if request.checkpoint is None else load_weights(request.checkpoint, request.name, network).rest
    return Built(network, last_layers=widths(rest))
