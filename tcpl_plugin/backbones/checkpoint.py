"""What `--weights` names: its tensors, and what it says of the model that they belong to."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from tcpl_plugin.backbones.preprocessing import KEYS, as_config
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.utils.errors import TcplError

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
        if size := self.arguments.get("img_size"):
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
        if size := flags.get("img_size"):
            described["input_size"] = described["input_size"] or (3, size, size)
        arguments = (flags.get("model_kwargs") or {}) | ({"global_pool": flags["gp"]} if flags["gp"] else {})
        return {"architecture": flags["model"], "model_args": arguments, "pretrained_cfg": described}

    @cached_property
    def _contents(self) -> Any:
        if not (file := self.file).is_file():
            raise TcplError(f"The weights file {file} does not exist. Give --weights a file, or a model's folder.")
        try:
            if file.suffix == ".safetensors":
                return load_file(file)
            with torch.serialization.safe_globals([(_StandIn, name) for name in PASSED_OVER]):
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # an unpickler raises anything at bytes that are no pickle
            if named := re.search(r"GLOBAL (\S+)", str(error)):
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
