"""Finding a network's tensors in a checkpoint, however deep and under whatever prefix they lie."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from tcpl_plugin.backbones.checkpoint import Checkpoint, Tensors, weights_file
from tcpl_plugin.utils.errors import TcplError, flag
from tcpl_plugin.utils.progress import announce

__all__ = ["backbone_named_by", "weights_file"]

# Counters, and the layers after the feature maps.
_OPTIONAL = re.compile(r"(heads?|head_dist|fc|fc_norm|classifier|attn_pool)\..*|.*num_batches_tracked")
_WRAPPERS = re.compile(r"(?:(?:state_dict|model|module|backbone\.network)(?:_ema)?\.)*")
# Pillow's weights of red, green and blue in grey.
LUMA = (0.299, 0.587, 0.114)


class Loaded(NamedTuple):
    network: Any
    absent: set[str]
    """The network's tensors that the checkpoint lacks, all of which come after the feature maps."""
    inside: Tensors
    """The tensors under the network's prefix that it has no place for, such as a classifier's."""
    beside: Tensors
    """Those of the other parts of the module that held the network."""

    @property
    def rest(self) -> Tensors:
        return self.beside | self.inside

    @property
    def can_pool(self) -> bool:
        """A normalisation that was left as it starts does no harm. A random matrix does."""
        return all(tensor.ndim < 2 for key, tensor in self.network.state_dict().items() if key in self.absent)

    def fill(self, model: nn.Module, prefix: str = "") -> bool:
        """Load a whole model, which has the network under `prefix`, if the rest holds exactly its other layers."""
        state = {prefix + key: part for key, part in self.network.state_dict().items() if key not in self.absent}
        wanted = {
            key: part for key, part in model.state_dict().items() if key not in state and "num_batches" not in key
        }
        for rest in (self.inside, self.rest):
            layers = {key.removesuffix(".bias") for key in rest if key.endswith(".bias")} | widths(rest).keys()
            found = {k: part for k, part in rest.items() if k.rpartition(".")[0] in layers and "num_batches" not in k}
            if len(layers) == 1 and len(ours := widths(wanted)) == 1:
                # One linear layer is the classifier under any name, such as fc.1 after a dropout. It may lack a bias.
                ((layer, width),) = ours.items()
                bias = {f"{layer}.bias": torch.zeros(width)} if f"{layer}.bias" in wanted else {}
                found = bias | {f"{layer}.{key.rpartition('.')[2]}": part for key, part in found.items()}
            if {key: part.numel() for key, part in found.items()} == {
                key: part.numel() for key, part in wanted.items()
            }:
                model.load_state_dict(state | {key: found[key].reshape(wanted[key].shape) for key in wanted}, False)
                return True
        return False


def widths(tensors: Tensors) -> dict[str, int]:
    """The number of outputs of each linear and convolutional layer among them."""
    return {
        k.removesuffix(".weight"): len(t) for k, t in sorted(tensors.items()) if k.endswith(".weight") and t.ndim > 1
    }


def backbone_named_by(weights: Path) -> str | None:
    """The `--backbone` that a run, a model's folder or a checkpoint of timm's train.py says it is for."""
    return Checkpoint(weights).backbone


def load_weights(
    checkpoint: Checkpoint,
    name: str,
    network: nn.Module,
    *,
    rename: Callable[[Tensors], Tensors] = dict,
    rebuild: Callable[[Tensors], nn.Module] | None = None,
) -> Loaded:
    """Fill a network from a checkpoint, which must have every tensor that the feature maps depend on.

    Args:
        checkpoint: Where the tensors are.
        name: The backbone's, for messages.
        network: With random weights.
        rename: Gives the checkpoint's tensors the network's names.
        rebuild: For tensors that do not fit as they are, has the network's library convert their layout or input size.
    """
    own = network.state_dict()
    needed = {key for key in own if not _OPTIONAL.fullmatch(key)}
    prefix = _prefix(checkpoint.tensors, own)
    as_saved = {key.removeprefix(prefix): part for key, part in checkpoint.tensors.items() if key.startswith(prefix)}
    found = _for_three_channels(rename(as_saved), own, checkpoint)
    fitting = {key: tensor for key, tensor in found.items() if key in own and tensor.shape == own[key].shape}
    absent, spare = own.keys() - fitting.keys(), found.keys() - own.keys()
    network.load_state_dict(fitting, strict=False)
    if needed & absent and rebuild is not None:
        # A converter raises whatever it likes at tensors that are not for it.
        with suppress(Exception), torch.random.fork_rng(devices=[]), _watching_loads() as loads:
            network = rebuild(dict(found))
            if not (needed & set(loads[-1].missing_keys)):
                absent, spare = set(loads[-1].missing_keys), set(loads[-1].unexpected_keys)
    missing = needed & absent
    # A deeper network of the same family has all our tensors, and more layers between them.
    parts = {key.partition(".")[0] for key in needed}
    extra = [key for key in spare if key.partition(".")[0] in parts and key.endswith(("weight", "bias", "gamma"))]
    if missing or extra:
        fault = f"'{min(missing)}' does not" if missing else f"it has {len(extra)} more, such as '{min(extra)}'"
        raise TcplError(
            f"{checkpoint.file} does not hold weights for '{name}': {len(needed - missing)} of the backbone's "
            f"{len(needed)} tensors match, and {fault}. "
            f"Give {flag('--backbone')} {checkpoint.backbone or 'the model that the file was saved from'}."
        )
    where = f"{checkpoint.file}, under '{prefix}'" if prefix else checkpoint.file
    announce(f"Loaded {len(needed)} of {len(needed)} tensors from {where}")
    inside = {key: found[key] for key in found.keys() - fitting.keys() if key in spare or _OPTIONAL.fullmatch(key)}
    return Loaded(network, absent & own.keys(), inside, _beside(checkpoint.tensors, prefix, as_saved))


def _prefix(tensors: Tensors, own: Tensors) -> str:
    """The one under which most names are the network's. Of two copies, timm takes the average and MoCo the query."""
    counts = Counter[str]()
    for key in tensors:
        counts.update(key[: at.end()] for at in re.finditer(r"^|\.", key) if key[at.end() :] in own)
    # Names in another layout say nothing, but the usual wrappers can still be taken off for the converter.
    wrappers = Counter(match[0] for key in tensors if (match := _WRAPPERS.match(key)))
    counts = counts if 2 * max(counts.values(), default=0) > len(own) else wrappers + counts
    return max(counts, key=lambda p: (counts[p], bool(re.match(r"\w+_ema\.", p)), "encoder_k" not in p), default="")


def _beside(tensors: Tensors, prefix: str, inside: Tensors) -> Tensors:
    """The other parts of the module that held the network, less any second copy of the network itself."""
    parent = re.sub(r"[^.]*\.$", "", prefix)
    others = {key: tensor for key, tensor in tensors.items() if key.startswith(parent) and not key.startswith(prefix)}
    longest = max(inside, key=len)
    copies = tuple(key.removesuffix(longest) for key in others if key.endswith(f".{longest}"))
    return {key: tensor for key, tensor in others.items() if not key.startswith(copies)}


def _for_three_channels(found: Tensors, own: Tensors, checkpoint: Checkpoint) -> Tensors:
    """A first layer for grey images becomes one that turns RGB to grey and then does the same."""
    first = next((key for key in own if own[key].ndim == 4 and own[key].shape[1] == 3 and key in found), None)
    if first is None or found[first].ndim != 4 or (channels := found[first].shape[1]) == 3:
        return found
    fault = f"{checkpoint.file} is for images with {channels} channel{'s' * (channels > 1)}"
    if channels != 1:
        raise TcplError(f"{fault}, and only grey and RGB images are read.")
    if any(len(set(checkpoint.input_config.get(key, ()))) != 1 for key in ("mean", "std")):
        raise TcplError(
            f"{fault}, and does not say that channel's mean and deviation. Save the model as a timm folder, and put "
            'them in the pretrained_cfg of its config.json, as in "mean": [0.5], "std": [0.25].'
        )
    return found | {first: found[first] * torch.tensor(LUMA)[:, None, None]}


@contextmanager
def _watching_loads() -> Iterator[list[Any]]:
    """Collect what `load_state_dict` finds on networks made in the block: timm only logs the keys that it misses."""
    loads: list[Any] = []
    with ExitStack() as hooks:

        def watch(parent: nn.Module, name: str, child: nn.Module) -> None:
            hooks.enter_context(parent.register_load_state_dict_post_hook(lambda _, keys: loads.append(keys)))

        hooks.enter_context(nn.modules.module.register_module_module_registration_hook(watch))
        yield loads
