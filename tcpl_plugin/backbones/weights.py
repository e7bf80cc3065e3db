"""What `--weights` names, and finding a network's tensors in it, however deep and under whatever prefix they lie."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from tcpl_plugin.backbones.preprocessing import KEYS, as_config
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.utils.errors import TcplError, flag
from tcpl_plugin.utils.progress import announce

Tensors = dict[str, Tensor]

# What a run, timm and transformers call the weights in their folders.
FOLDER_FILES = ("model.safetensors", "pytorch_model.bin")
# What training scripts save beside their tensors. None of it is built: `_StandIn` takes its place.
PASSED_OVER = [
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
    "numpy.dtype",
    "numpy.ndarray",
    "argparse.Namespace",
]
DEEPEST_NESTING = 8

__all__ = ["backbone_named_by", "weights_file"]

# Counters, and the layers after the feature maps.
_OPTIONAL = re.compile(r"(heads?|head_dist|fc|fc_norm|classifier|attn_pool)\..*|.*num_batches_tracked")
_WRAPPERS = re.compile(r"(?:(?:state_dict|model|module|backbone\.network)(?:_ema)?\.)*")
# Pillow's weights of red, green and blue in grey.
LUMA = (0.299, 0.587, 0.114)


class _StandIn:
    state: Any = None

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None:
        self.state = state


def weights_file(path: Path) -> Path:
    """A folder stands for the weights in it."""
    if not path.is_dir():
        return path
    return next((path / name for name in FOLDER_FILES if (path / name).is_file()), path / FOLDER_FILES[0])


class Checkpoint:
    """A file of tensors, or the folder of a run, of a timm model or of a Hugging Face model. It is read on demand."""

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, weights_file(path)

    @cached_property
    def tensors(self) -> Tensors:
        """Nested containers are flattened, with dots between their keys."""
        return dict(_flattened(self._contents))

    @property
    def is_transformers_folder(self) -> bool:
        return "model_type" in self._config and "architecture" not in self._config

    @cached_property
    def run_card(self) -> dict[str, Any]:
        """Empty, unless this is a run of ours."""
        with suppress(SafetensorError, OSError), safe_open(self.file, "pt") as stored:
            return json.loads((stored.metadata() or {}).get("tcpl", "{}"))
        return {}

    @property
    def backbone(self) -> str | None:
        """The `--backbone` that it says it is for."""
        if self.is_transformers_folder:
            return str(self.file.parent.resolve())
        return self.run_card.get("backbone") or self._timm_config.get("architecture")

    @property
    def arguments(self) -> dict[str, Any]:
        """Those that timm built the model with."""
        if self.run_card:
            return (self.run_card.get("blueprint") or {}).get("arguments", {})
        return self._timm_config.get("model_args") or {}

    @property
    def input_config(self) -> dict[str, Any]:
        """What it says of the model's input, in the keys of timm's `pretrained_cfg`."""
        if self.run_card:
            return as_config(Preprocessing(**self.run_card["preprocessing"]))
        config = self._timm_config.get("pretrained_cfg", self._timm_config)
        described = {key: config[key] for key in KEYS if config.get(key)}
        size = self.arguments.get("img_size")
        if size:
            described["input_size"] = (3, size, size) if isinstance(size, int) else (3, *size)
        return described

    @cached_property
    def _config(self) -> dict[str, Any]:
        beside = self.file.with_name("config.json")
        if self.file.name not in FOLDER_FILES or not beside.is_file():
            return {}
        try:
            return dict(json.loads(beside.read_bytes()))
        except (ValueError, TypeError) as error:
            raise TcplError(f"{beside} does not describe a model in JSON. ({error})") from error

    @cached_property
    def _timm_config(self) -> dict[str, Any]:
        """A timm folder's config.json, or the same from the flags that timm's train.py saves with its weights."""
        if "architecture" in self._config:
            return self._config
        contents = self._contents if self.file.suffix != ".safetensors" else None
        flags = getattr(contents.get("args"), "state", None) if isinstance(contents, dict) else None
        if not (isinstance(flags, dict) and {"model", "crop_pct", "gp"} <= flags.keys()):
            return {}
        described = {key: flags.get(key) for key in KEYS}
        size = flags.get("img_size")
        if size:
            described["input_size"] = described["input_size"] or (3, size, size)
        arguments = (flags.get("model_kwargs") or {}) | ({"global_pool": flags["gp"]} if flags["gp"] else {})
        return {"architecture": flags["model"], "model_args": arguments, "pretrained_cfg": described}

    @cached_property
    def _contents(self) -> Any:
        file = self.file
        if not file.is_file():
            raise TcplError(f"The weights file {file} does not exist. Give --weights a file, or a model's folder.")
        try:
            if file.suffix == ".safetensors":
                return load_file(file)
            with torch.serialization.safe_globals([(_StandIn, name) for name in PASSED_OVER]):
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # an unpickler raises anything at bytes that are no pickle
            named = re.search(r"GLOBAL (\S+)", str(error))
            if named:
                raise TcplError(
                    f"{file} holds a Python object ({named[1]}), and loading that could run code. Where you trust the "
                    "file, load it yourself and save only the tensors: torch.save(model.state_dict(), FILE)."
                ) from error
            raise TcplError(
                f"{file} is damaged, or is neither a PyTorch state_dict nor a .safetensors file."
            ) from error


def _flattened(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield ".".join(path), value
    elif isinstance(value, Mapping | list | tuple) and len(path) < DEEPEST_NESTING:
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(inner, (*path, str(key)))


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
