"""Domain adaptation that shows why it answered. These names and `nn` are the public API; importing patches nothing."""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

_MODULE_OF = {
    "train": "runs.train",
    "load": "runs.run",
    "main": "cli",
    "TcplError": "utils.errors",
    "Callback": "training.training",
    "Loss": "nn.losses",
    "Head": "nn.heads",
    "Options": "utils.options",
    "register_loss": "config.extending",
    "register_head": "config.extending",
    "register_labeler": "config.extending",
    "pseudo_label": "labelers",
    "register_backbone": "config.extending",
    "register": "tllib.registration",
    "PrototypeClassifier": "tllib.classifiers",
    "PrototypeMDDClassifier": "tllib.classifiers",
    "MemoryBankClassifier": "tllib.classifiers",
    "MemoryBankMDDClassifier": "tllib.classifiers",
    "DropInClassifier": "tllib.classifiers",
    "DropInMDDClassifier": "tllib.classifiers",
    "PseudoLabeler": "tllib.pseudo_labelers",
    "ConsistencyPseudoLabeler": "tllib.pseudo_labelers",
    "Preprocessing": "data.images",
}
__all__ = list(_MODULE_OF)  # without `nn`, which a star import would put in the place of torch's


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `tcpl --help` does not wait for torch.
    if name == "nn":
        return import_module(f"{__name__}.nn")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "nn"]
