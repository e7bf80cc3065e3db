"""Domain adaptation that shows why it answered. These names are the whole public API; importing patches nothing."""

from importlib import import_module
from typing import Any

_MODULE_OF = {
    "train": "workflows.training.train",
    "load": "workflows.using.run",
    "TcplError": "errors",
    "register": "host.registration",
    "PrototypeClassifier": "host.classifiers",
    "PrototypeMDDClassifier": "host.classifiers",
    "MemoryBankClassifier": "host.classifiers",
    "MemoryBankMDDClassifier": "host.classifiers",
    "ConsistencyPseudoLabeler": "host.attachment",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `tcpl --help` does not wait for torch.
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
