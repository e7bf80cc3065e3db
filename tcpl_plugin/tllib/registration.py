"""Making tllib importable, and adding our classifiers, dataset and backbones to it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import timm
from timm.models import get_deprecated_models

from tcpl_plugin.backbones import Backbone, create_backbone
from tcpl_plugin.tllib import classifiers
from tcpl_plugin.tllib.compatibility import mend_tllib, restore_removed_names
from tcpl_plugin.tllib.folders import Folders
from tcpl_plugin.tllib.image_lists import mend_datasets
from tcpl_plugin.utils.errors import TcplError

# timm's families that return tokens or channels-last maps, on which tllib's own route to timm crashes.
TRANSFORMERS = ["vision_transformer", "deit", "beit", "eva", "swin_transformer", "swin_transformer_v2"]


@dataclass(frozen=True)
class TimmBackbone:
    """What a script finds in `tllib.vision.models` under a timm name."""

    name: str

    def __call__(self, pretrained: bool = True, image_size: int = 224, weights: Path | None = None) -> Backbone:
        return create_backbone(self.name, image_size, pretrained=pretrained, weights=weights)


@functools.cache
def register() -> None:
    """Patch tllib for a current torch, and add our classifiers, dataset and backbones to it. Call it before importing.

    Example:
        tcpl_plugin.register()
        from tllib.alignment.dann import DomainAdversarialLoss
    """
    if find_spec("tllib") is None:
        raise TcplError(
            "tllib cannot be imported. It is not on PyPI: run `git clone https://github.com/thuml/"
            "Transfer-Learning-Library`, and put that folder on PYTHONPATH or run one of its own scripts."
        )
    restore_removed_names()
    try:
        mend_tllib()
        mend_datasets()
        models, datasets = import_module("tllib.vision.models"), import_module("tllib.vision.datasets")
    except ModuleNotFoundError as error:
        raise TcplError(f"tllib needs '{error.name}'. Install tcpl-plugin with its extra: [tllib].") from error
    vars(datasets)["Folders"] = Folders
    tagged = [name for name in timm.list_pretrained() if "." in name]
    for name in tagged + timm.list_models(module=TRANSFORMERS):
        vars(models).setdefault(name, TimmBackbone(name))
    for name, successor in get_deprecated_models().items():  # tllib's own recipes use some
        vars(models).setdefault(name, TimmBackbone(successor))
    plain = [classifiers.ExampleClassifier, classifiers.PrototypeClassifier, classifiers.MemoryBankClassifier]
    mdd = [classifiers.ExampleMDDClassifier, classifiers.PrototypeMDDClassifier, classifiers.MemoryBankMDDClassifier]
    forms: dict[str, Sequence[type]] = {"dann": plain, "cdan": plain, "mdd": mdd}
    for method, kinds in forms.items():
        vars(import_module(f"tllib.alignment.{method}")).update({kind.__name__: kind for kind in kinds})
