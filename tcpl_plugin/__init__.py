"""Domain adaptation that shows why it answered. These names and `nn` are the public API; importing patches nothing."""

from importlib import import_module
from typing import Any

_MODULE_OF = {
    "train": "workflows.training.train",
    "load": "workflows.using.run",
    "main": "cli",
    "TcplError": "errors",
    "Callback": "engine.training",
    "Loss": "losses",
    "Head": "heads",
    "Options": "options",
    "register_loss": "extending",
    "register_head": "extending",
    "register_backbone": "extending",
    "register": "host.registration",
    "PrototypeClassifier": "host.classifiers",
    "PrototypeMDDClassifier": "host.classifiers",
    "MemoryBankClassifier": "host.classifiers",
    "MemoryBankMDDClassifier": "host.classifiers",
    "ConsistencyPseudoLabeler": "host.attachment",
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
