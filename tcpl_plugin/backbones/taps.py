"""Reading features from inside a user's whole classifier, which has no method that gives them."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tcpl_plugin.backbones.probing import in_eval_mode, noise_image

Taps = dict[str, str]
"""The names of layers: the linear `classifier`, and if there is one, that of the `maps` whose mean it reads."""


def find_classifier(module: nn.Module, size: int) -> Taps | None:
    """By trial. None unless the module's output is that of a linear layer, with or without a softmax."""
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
    if not (linear and isinstance(output, Tensor) and output.ndim == 2):
        return None
    name, pooled, logits = linear[-1]
    if not any(_same(output, form) for form in (logits, logits.softmax(-1), logits.log_softmax(-1))):
        return None
    is_their_mean = maps and _same(maps[-1][1].mean((2, 3)), pooled)
    return {"classifier": name} | ({"maps": maps[-1][0]} if is_their_mean else {})


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, rtol=1e-4, atol=1e-6)


class Tapped:
    """Runs the module, and gives the maps, or failing those the vectors, that its classifier reads."""

    def __init__(self, module: nn.Module, taps: Taps) -> None:
        self._module, self._seen = module, dict[str, Tensor]()
        module.get_submodule(taps["classifier"]).register_forward_hook(self._note_classifier)
        if "maps" in taps:
            module.get_submodule(taps["maps"]).register_forward_hook(self._note_maps)

    def __call__(self, images: Tensor) -> Tensor:
        seen = self.run(images)
        return seen.get("maps", seen["pooled"])

    def run(self, images: Tensor) -> dict[str, Tensor]:
        self._module(images)
        return {name: self._seen.pop(name) for name in list(self._seen)}

    def _note_classifier(self, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        self._seen.update(pooled=inputs[0], logits=output)

    def _note_maps(self, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        self._seen["maps"] = output


class Logits(nn.Module):
    """The module, less any softmax at its end."""

    def __init__(self, module: nn.Module, taps: Taps) -> None:
        super().__init__()
        self.module, self._tapped = module, Tapped(module, taps)

    def forward(self, images: Tensor) -> Tensor:
        return self._tapped.run(images)["logits"]
