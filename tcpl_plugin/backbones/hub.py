"""Loading from the Hugging Face hub or from a folder: quietly, and running nothing that a model brings."""

import json
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tcpl_plugin.utils.errors import TcplError

WEIGHTS_FILES = [
    f"{file}{index}" for file in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")
]
# A configuration may name its own code, or attention kernels to be fetched from the hub.
NO_FOREIGN_CODE = {"trust_remote_code": False, "attn_implementation": None}


def is_hugging_face(name: str) -> bool:
    return "/" in name.removeprefix("timm/")


def require(name: str, package: str) -> None:
    if find_spec(package) is None:
        raise TcplError(f"The Hugging Face model '{name}' needs {package}. Install tcpl-plugin with its extra: [hf].")


@contextmanager
def using_transformers(name: str, fix: str = "check its name, or give the folder that holds it") -> Iterator[None]:
    """Without its progress bars and warnings, and with its errors as ours."""
    require(name, "transformers")
    from transformers.utils import logging

    with ExitStack() as restore, naming_missing_weights(name, fix):
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


@contextmanager
def naming_missing_weights(name: str, fix: str) -> Iterator[None]:
    try:
        yield
    except TcplError:
        raise
    except Exception as error:  # timm and transformers pass on whatever their hub client raises
        raise TcplError(f"Could not get the weights of '{name}'; {fix}. ({in_brief(error)})") from error


def in_brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def fetched(name: str, *files: str) -> Path:
    """The first of these files that the model has."""
    from transformers.utils import cached_file

    faults = []
    for file in files:
        try:
            return Path(cached_file(name, file))
        except OSError as error:
            faults.append(error)
    raise faults[0]


def published_config(name: str) -> Any:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type.startswith("timm"):
        raise TcplError(f"'{name}' is a timm model. Give --backbone timm's own name for it, or --weights its folder.")
    if hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0  # hiding patches is for pretraining
    return config


def pretrained_model(name: str, config: Any, kind: str = "AutoModel") -> tuple[Any, set[str]]:
    """The model, and the names of the matrices that its file lacks, which are left random.

    Given a name with no safetensors file, transformers asks a service to convert it. Given a folder, it never does.
    """
    import transformers

    file = fetched(name, *WEIGHTS_FILES)
    for shard in set(json.loads(file.read_bytes())["weight_map"].values()) if file.suffix == ".json" else ():
        fetched(name, shard)
    try:
        model, report = getattr(transformers, kind).from_pretrained(
            file.parent, config=config, weights_only=True, output_loading_info=True, **NO_FOREIGN_CODE
        )
    except pickle.UnpicklingError as error:
        raise TcplError(
            f"{file} is damaged, or holds Python objects, and loading those could run code. "
            "Choose a model that has a model.safetensors."
        ) from error
    matrices = {key for key, tensor in model.state_dict().items() if tensor.ndim > 1 and not key.endswith("mask_token")}
    return model, matrices & set(report["missing_keys"])
