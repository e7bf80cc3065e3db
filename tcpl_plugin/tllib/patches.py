"""Patching tllib 0.4 in memory: for a current torch, for datasets whose links are dead, and with our parts in it."""

import functools
import multiprocessing.spawn
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
import timm
import torch.utils.data.dataset
import torchvision.models.resnet
from timm.models import get_deprecated_models
from torch import Tensor, nn
from torch.utils.data import DataLoader

from tcpl_plugin.backbones import create_backbone
from tcpl_plugin.data.folders import folder_classes, list_folder
from tcpl_plugin.nn import classifiers
from tcpl_plugin.nn.classifiers import TimmFeatures
from tcpl_plugin.tllib.batches import with_a_full_batch
from tcpl_plugin.tllib.datasets import Folders
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.features import as_maps

# timm's families that return tokens or channels-last maps, on which tllib's own route to timm crashes.
TRANSFORMERS = ["vision_transformer", "deit", "beit", "eva", "swin_transformer", "swin_transformer_v2"]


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
        patch_tllib()
        patch_datasets()
        models = vars(import_module("tllib.vision.models"))
        datasets = vars(import_module("tllib.vision.datasets"))
    except ModuleNotFoundError as error:
        raise TcplError(f"tllib needs '{error.name}'. Install tcpl-plugin with its extra: [tllib].") from error
    datasets["Folders"] = Folders
    models.update(timm_backbones() | models)
    for method, form in {"dann": "", "cdan": "", "mdd": "MDD"}.items():
        names = [f"{head}{form}Classifier" for head in ("DropIn", "Prototype", "MemoryBank")]
        vars(import_module(f"tllib.alignment.{method}")).update({name: getattr(classifiers, name) for name in names})


@functools.cache
def restore_removed_names() -> None:
    """Put back the three names that tllib needs, here and in every process that this one spawns."""
    vars(torch.utils.data.dataset).setdefault("T_co", TypeVar("T_co", covariant=True))
    vars(np).setdefault("float", float)
    names = [name for name in torchvision.models.resnet.__all__ if name.islower()]
    urls = {name: torchvision.models.get_model_weights(name)["IMAGENET1K_V1"].url for name in names}
    vars(torchvision.models.resnet).setdefault("model_urls", urls)

    # A spawned worker unpickles this dictionary before it imports anything of the user's.
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {"tcpl": _RestoreOnUnpickling()}


class _RestoreOnUnpickling:
    def __reduce__(self) -> tuple[Any, ...]:
        return restore_removed_names, ()


@functools.cache
def patch_tllib() -> None:
    from tllib.utils import analysis, data, logger

    start_iterating = data.ForeverDataIterator.__init__
    collect_feature = analysis.collect_feature
    checkpoint_path = logger.CompleteLogger.get_checkpoint_path
    start_logging = logger.TextLogger.__init__

    def iterate_small_domains_too(self: Any, data_loader: DataLoader[Any], device: Any = None) -> None:
        start_iterating(self, with_a_full_batch(data_loader), device)

    def collect_first_views(data_loader: DataLoader[Any], *arguments: Any, **options: Any) -> Any:
        batches = (views[:1] if isinstance(views, list) else [views] for views, *_ in with_a_full_batch(data_loader))
        return collect_feature(batches, *arguments, **options)

    def always_have_a_best(self: Any, name: Any = None) -> str:
        # At 0% a script first asks for `best` in order to load it, having never written it.
        asked = vars(self).setdefault("checkpoints_asked_for", set())
        if name == "best" and self.phase == "train" and "latest" in asked and "best" not in asked:
            shutil.copy(checkpoint_path(self, "latest"), checkpoint_path(self, "best"))
        asked.add(name)
        return checkpoint_path(self, name)

    def log_to_the_present_stdout(self: Any, filename: str, stream: Any = None) -> None:
        start_logging(self, filename, stream or sys.stdout)  # its default is the stdout of when it was imported

    logger.TextLogger.__init__ = log_to_the_present_stdout
    data.ForeverDataIterator.__init__ = iterate_small_domains_too
    analysis.collect_feature = collect_first_views
    logger.CompleteLogger.get_checkpoint_path = always_have_a_best
    # It stays sys.stdout after it is closed, so it must remain writable; and the real stdout is not its to close.
    logger.TextLogger.close = logger.TextLogger.flush


def patch_datasets() -> None:
    from tllib.vision import datasets

    vars(datasets._util)["exit"] = _refuse_missing_data  # after a failed download it would exit with 0
    for kind in (datasets.Office31, datasets.OfficeHome, datasets.VisDA2017):
        kind.__init__ = _with_fewer_downloads(kind, 0)
        kind.parse_data_file = _list_or_folders(kind)
    # Its lists split each domain into training and test images, so they do not follow from its folders.
    datasets.DomainNet.__init__ = _with_fewer_downloads(datasets.DomainNet, 1)


def _refuse_missing_data(status: int) -> NoReturn:
    raise TcplError(
        "tllib could not find or download the part of the dataset that is named above. Many of its links are dead: "
        "get the images from the dataset's makers, and unpack them under the root as DOMAIN/CLASS/. Office31, "
        "OfficeHome and VisDA2017 need no more. For another, give `-d Folders`, with folders or lists after -s and -t."
    )


def _domain_folder(root: str, listing: str) -> Path | None:
    """Office-Home's makers write `Real World` where tllib has `Real_World`."""
    name = Path(listing).stem
    return next(filter(Path.is_dir, [Path(root, name), Path(root, name.replace("_", " "))]), None)


def _with_fewer_downloads(kind: Any, needed: int) -> Any:
    """tllib fetches its lists, and then every domain. If this domain is there, only the first `needed` are."""

    start = kind.__init__

    @functools.wraps(start)
    def construct(self: Any, root: str, task: str, *others: Any, **named: Any) -> None:
        if task not in self.image_list:
            raise TcplError(f"The domains of {kind.__name__} are {', '.join(self.image_list)}, not '{task}'.")
        if _domain_folder(root, self.image_list[task]):
            self.download_list = self.download_list[:needed]
        start(self, root, task, *others, **named)

    return construct


def _list_or_folders(kind: Any) -> Any:
    parse = kind.parse_data_file

    def samples(self: Any, listing: str) -> list[tuple[str, int]]:
        if Path(listing).exists():
            return parse(self, listing)
        # Beside tllib's own lists, ours could number the classes in another order.
        if any(Path(self.root, other).exists() for other in self.image_list.values()):
            raise TcplError(f"{listing} is missing. Add it, or move its folder away to read the images' folders alone.")
        folder = _domain_folder(self.root, listing)
        if not folder or not (files := list_folder(folder)[0]):
            raise TcplError(f"{self.root} has neither {listing} nor a folder of images called {Path(listing).stem}.")
        names = folder_classes(folder, files)
        others = sorted({name or "(in no folder)" for name in names} - set(kind.CLASSES))
        if others:
            fix = "Rename them, or give `-d Folders`"
            raise TcplError(f"Some folders in {folder} are not classes of this dataset. {fix}:{bulleted(others)}")
        return [(str(file), kind.CLASSES.index(name)) for file, name in zip(files, names, strict=True)]

    return samples


class PooledTimm(TimmFeatures):
    """For --no-pool: a transformer's own pooled output, such as its class token, as timm gave it to tllib's authors."""

    def forward(self, images: Tensor) -> Tensor:
        output = self.network.forward_features(images)
        if output.ndim == 3:
            return self.network.forward_head(output, pre_logits=True)
        return as_maps(output, self.network).mean((2, 3))


@dataclass(frozen=True)
class TimmBackbone:
    """What a script finds in `tllib.vision.models` under a timm name."""

    name: str

    def __call__(self, pretrained: bool = True, image_size: int = 224, weights: Path | None = None) -> nn.Module:
        return TimmFeatures(create_backbone(self.name, image_size, pretrained=pretrained, weights=weights).network)


def timm_backbones() -> dict[str, TimmBackbone]:
    """With the names that timm has since changed, some of which tllib's recipes use."""
    names = [name for name in timm.list_pretrained() if "." in name] + timm.list_models(module=TRANSFORMERS)
    return {name: TimmBackbone(today) for name, today in (get_deprecated_models() | {n: n for n in names}).items()}


def script_backbone(stock: Callable[[], nn.Module], flags: dict[str, Any], weights: Path | None, pool: bool) -> Any:
    """The backbone that a script's `flags` name. `stock` builds it as the script would."""
    from tllib.vision import models

    factory = vars(models).get(flags.get("arch", ""))
    if not isinstance(factory, TimmBackbone):
        if weights is not None:
            raise TcplError("--weights needs a timm name with its tag after -a, such as resnet50.a1_in1k.")
        return stock()
    size = flags.get("resize_size", 224) if flags.get("val_resizing") == "res." else 224
    backbone = factory(not flags.get("scratch"), size, weights)
    return PooledTimm(backbone.network) if pool else backbone
