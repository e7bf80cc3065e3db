"""Reading features from inside a user's whole classifier, which has no method that gives them."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tcpl_plugin.backbones.probing import in_eval_mode, noise_image

Taps = dict[str, str]
"""The names of layers: the linear `classifier`, and if there is one, that of the `maps` whose mean it reads."""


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
        self.module, self._gives_probabilities = module, bool(output.min() >= 0 and (output.sum() - 1).abs() < 1e-5)

    def forward(self, images: Tensor) -> Tensor:
        output = self.module(images.contiguous())
        return output.clamp(min=torch.finfo(output.dtype).tiny).log() if self._gives_probabilities else output
