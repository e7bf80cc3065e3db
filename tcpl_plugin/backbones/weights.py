"""Finding a backbone's tensors in a checkpoint, however deep and under whatever prefix they lie."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from tcpl_plugin.backbones.preprocessing import KEYS, as_config
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.utils.errors import TcplError, flag
from tcpl_plugin.utils.progress import announce

Tensors = dict[str, Tensor]

# What training scripts save beside their tensors. None of it is built: `_Ignored` stands in for it.
BYSTANDERS = [
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
    "numpy.dtype",
    "numpy.ndarray",
    "argparse.Namespace",
]
# Counters, and the layers after the feature maps.
_UNUSED = re.compile(r"(head|head_dist|fc|fc_norm|classifier|attn_pool)\..*|.*num_batches_tracked")
DEEPEST_NESTING = 8


class _Ignored:
    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def weights_file(path: Path) -> Path:
    """A run's folder stands for its model."""
    return path / "model.safetensors" if path.is_dir() else path


def input_config(path: Path) -> dict[str, Any]:
    """What a run, or timm's config.json beside the weights, says of the model's input."""
    file = weights_file(path)
    if file.suffix == ".safetensors" and file.is_file():
        with suppress(SafetensorError, KeyError), safe_open(file, "pt") as stored:
            return as_config(Preprocessing(**json.loads((stored.metadata() or {})["tcpl"])["preprocessing"]))
    if not (beside := file.with_name("config.json")).is_file():
        return {}
    config = json.loads(beside.read_bytes())
    config = config.get("pretrained_cfg", config) if "architecture" in config else {}
    return {key: config[key] for key in KEYS if config.get(key)}


def load_weights(path: Path, name: str, build: Callable[[Tensors | None], nn.Module]) -> tuple[nn.Module, bool]:
    """The network, with every tensor that its maps depend on taken from the file; and whether its pooling is too.

    `build(None)` makes it with random weights. `build(tensors)` has its library convert another layout or input size.
    """
    file, random_state = weights_file(path), torch.get_rng_state()
    tensors, network = _read(file), build(None)
    own = network.state_dict()
    needed = {key for key in own if not _UNUSED.fullmatch(key)}
    prefix = _prefix(tensors, own)
    found = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    fitting = {key: tensor for key, tensor in found.items() if key in own and tensor.shape == own[key].shape}
    absent, spare = own.keys() - fitting.keys(), found.keys() - own.keys()
    network.load_state_dict(fitting, strict=False)
    if needed & absent:
        torch.set_rng_state(random_state)
        # A converter raises whatever it likes at tensors that are not for it.
        with suppress(Exception), _watching_loads() as loads:
            network = build(found)
            if not (needed & set(loads[-1].missing_keys)):
                absent, spare = set(loads[-1].missing_keys), set(loads[-1].unexpected_keys)
    missing = needed & absent
    # A deeper network of the same family has all our tensors, and more layers between them.
    parts = {key.partition(".")[0] for key in needed}
    extra = [key for key in spare if key.partition(".")[0] in parts and key.endswith(("weight", "bias", "gamma"))]
    if missing or extra:
        fault = f"'{min(missing)}' does not" if missing else f"it has {len(extra)} more, such as '{min(extra)}'"
        raise TcplError(
            f"{file} does not hold weights for '{name}': {len(needed - missing)} of the backbone's {len(needed)} "
            f"tensors match, and {fault}. Give {flag('--backbone')} {_backbone_of(file)}."
        )
    announce(f"Loaded {len(needed)} of {len(needed)} tensors from {file}" + f", under '{prefix}'" * bool(prefix))
    # A normalisation that was left as it starts does no harm. A random matrix does.
    return network, all(own[key].ndim < 2 for key in absent & own.keys())


def _read(file: Path) -> Tensors:
    if not file.is_file():
        raise TcplError(f"The weights file {file} does not exist. Give --weights a file or a finished run.")
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        with torch.serialization.safe_globals([(_Ignored, name) for name in BYSTANDERS]):
            return dict(_flattened(torch.load(file, map_location="cpu", weights_only=True)))
    except Exception as error:  # an unpickler raises anything at bytes that are no pickle
        if stranger := re.search(r"GLOBAL (\S+)", str(error)):
            raise TcplError(
                f"{file} holds a Python object ({stranger[1]}), and loading that could run code. Where you trust the "
                "file, load it yourself and save only the tensors: torch.save(model.state_dict(), FILE)."
            ) from error
        raise TcplError(f"{file} is damaged, or is neither a PyTorch state_dict nor a .safetensors file.") from error


def _flattened(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield ".".join(path), value
    elif isinstance(value, Mapping | list | tuple) and len(path) < DEEPEST_NESTING:
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(inner, (*path, str(key)))


def _prefix(tensors: Tensors, own: Tensors) -> str:
    """The one under which most names are the network's. Of two copies, timm takes the average and MoCo the query."""
    counts = Counter[str]()
    for key in tensors:
        counts.update(key[: at.end()] for at in re.finditer(r"^|\.", key) if key[at.end() :] in own)
    # Names in another layout say nothing, but the usual wrappers can still be taken off for the converter.
    wrappers = Counter(re.sub(r"^((?:(?:state_dict|model|module)(?:_ema)?\.)*).*", r"\1", key) for key in tensors)
    counts = counts if 2 * max(counts.values(), default=0) > len(own) else wrappers + counts
    return max(counts, key=lambda p: (counts[p], bool(re.match(r"\w+_ema\.", p)), "encoder_k" not in p), default="")


@contextmanager
def _watching_loads() -> Iterator[list[Any]]:
    """Collect what `load_state_dict` finds on networks made in the block: timm only logs the keys that it misses."""
    loads: list[Any] = []
    with ExitStack() as hooks:

        def watch(parent: nn.Module, name: str, child: nn.Module) -> None:
            hooks.enter_context(parent.register_load_state_dict_post_hook(lambda _, keys: loads.append(keys)))

        hooks.enter_context(nn.modules.module.register_module_module_registration_hook(watch))
        yield loads


def _backbone_of(file: Path) -> str:
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as stored:
            if named := re.search(r'"backbone":"(.+?)"', (stored.metadata() or {}).get("tcpl", "")):
                return f"{named[1]}, as that run had"
    return "the model that the file was saved from"
