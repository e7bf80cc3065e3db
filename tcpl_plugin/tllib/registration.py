"""Making tllib importable, and adding our classifiers, dataset and backbones to it."""

import functools
from importlib import import_module
from importlib.util import find_spec

from tcpl_plugin.nn import classifiers
from tcpl_plugin.tllib.backbones import timm_backbones
from tcpl_plugin.tllib.compatibility import mend_tllib, restore_removed_names
from tcpl_plugin.tllib.folders import Folders
from tcpl_plugin.tllib.image_lists import mend_datasets
from tcpl_plugin.utils.errors import TcplError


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
        models, datasets = vars(import_module("tllib.vision.models")), vars(import_module("tllib.vision.datasets"))
    except ModuleNotFoundError as error:
        raise TcplError(f"tllib needs '{error.name}'. Install tcpl-plugin with its extra: [tllib].") from error
    datasets["Folders"] = Folders
    models.update(timm_backbones() | models)
    for method, form in {"dann": "", "cdan": "", "mdd": "MDD"}.items():
        names = [f"{head}{form}Classifier" for head in ("DropIn", "Prototype", "MemoryBank")]
        vars(import_module(f"tllib.alignment.{method}")).update({name: getattr(classifiers, name) for name in names})
