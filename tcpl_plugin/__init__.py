"""Domain adaptation that shows why it answered. These names and `nn` are the public API; importing patches nothing."""

from tcpl_plugin.utils import lazy_names

__version__ = "0.4.0"

_MODULE_OF = {
    "train": "runs.train",
    "load": "runs.run",
    "main": "cli",
    "TcplError": "utils.errors",
    "Callback": "training.training",
    "Loss": "nn.losses",
    "Head": "nn.head",
    "Options": "utils.options",
    "register_loss": "config.extending",
    "register_head": "config.extending",
    "register_labeler": "config.extending",
    "pseudo_label": "labelers",
    "register_backbone": "config.extending",
    "register": "tllib.patches",
    "PrototypeClassifier": "nn.classifiers",
    "PrototypeMDDClassifier": "nn.classifiers",
    "MemoryBankClassifier": "nn.classifiers",
    "MemoryBankMDDClassifier": "nn.classifiers",
    "DropInClassifier": "nn.classifiers",
    "DropInMDDClassifier": "nn.classifiers",
    "PseudoLabeler": "nn.pseudo_labeler",
    "ConsistencyPseudoLabeler": "nn.pseudo_labeler",
    "Preprocessing": "data.images",
}
__all__ = list(_MODULE_OF)  # without `nn`, which a star import would put in the place of torch's
__getattr__ = lazy_names(__name__, _MODULE_OF | {"nn": "nn"})  # so that `tcpl --help` does not wait for torch


def __dir__() -> list[str]:
    return [*__all__, "nn"]
