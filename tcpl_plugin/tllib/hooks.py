"""The names in a script that are swapped for ours. Each hook is first given the function that it replaces."""

import inspect
import logging
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.config.settings import READING_KEYS
from tcpl_plugin.tllib.backbones import script_backbone, speed_up
from tcpl_plugin.tllib.batches import IndexedBatches
from tcpl_plugin.tllib.classifiers import DropInClassifier, DropInMDDClassifier, options_it_has
from tcpl_plugin.tllib.folders import Folders
from tcpl_plugin.tllib.log_folder import becoming_a_run
from tcpl_plugin.tllib.scripts import CLASSIFIER_NAMES, obstacle, refusal
from tcpl_plugin.tllib.settings import script_config, swaps_classifier
from tcpl_plugin.training.loop import describe
from tcpl_plugin.utils.errors import TcplError

logger = logging.getLogger(__name__)

NEVER = -1e4
"""A logit that never wins."""


class _ForAScript(DropInClassifier):
    """Scripts take the softmax of any output, and the open-set ones count a last class that the source lacks."""

    spare_columns = 0

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        padded = partial(F.pad, pad=(0, self.spare_columns), value=NEVER)
        if not self.training:
            return padded(self.head.probabilities(self._look(x)).log().clamp(min=NEVER))
        logits, second = super().forward(x)
        return padded(logits), second


class _ForAnMDDScript(_ForAScript, DropInMDDClassifier):
    pass


class Hooks:
    """With no head, pseudo-labels or alignment in `settings`, the script keeps its own classifier."""

    def __init__(self, script_name: str, settings: dict[str, Any]) -> None:
        self.refusal, self.config = partial(refusal, script_name), script_config(settings)
        self.settings, self.swaps = settings | {"pseudo_labels": self.config.pseudo_labels}, swaps_classifier(settings)
        self._flags: dict[str, Any] = {}
        self._datasets: dict[str, Any] = {}
        self._batches: dict[str, IndexedBatches] = {}
        self._classifier: DropInClassifier | None = None

    def install(self, names: dict[str, Any]) -> None:
        utils = getattr(names.get("utils"), "__dict__", {})
        self._is_open_set = "open_set" in utils
        hooks: dict[str, Any] = {"main": self._main, "get_dataset": self._get_dataset, "get_model": self._get_model}
        if self.swaps:
            if reason := obstacle(names):
                raise self.refusal(reason)
            hooks |= dict.fromkeys(CLASSIFIER_NAMES, self._new_classifier) | {"ForeverDataIterator": self._iterator}
        if "main" in names and "get_model" in utils:
            for space in (names, utils):
                space.update({name: partial(hook, space[name]) for name, hook in hooks.items() if name in space})
        elif self.settings.keys() - {"pseudo_labels"}:
            raise self.refusal("it lacks main or utils.get_model")

    def _main(self, main: Callable[[Namespace], None], arguments: Namespace) -> None:
        self._flags, head = vars(arguments), self.config.head if self.swaps else None
        with becoming_a_run(self._flags, head, self.config.weights, lambda: self._classifier):
            main(arguments)

    def _get_model(self, get_model: Any, *positional: Any, **named: Any) -> Any:
        pool = bool(self._flags.get("no_pool")) and not self.swaps
        backbone = script_backbone(partial(get_model, *positional, **named), self._flags, self.config.weights, pool)
        return speed_up(backbone, self.config.precision) if "precision" in self.settings else backbone

    def _get_dataset(self, get_dataset: Any, *positional: Any, **named: Any) -> Any:
        given = inspect.signature(get_dataset).bind(*positional, **named).arguments
        if self.swaps and given.get("train_target_transform") is not None:
            raise self.refusal("it makes its own views of the target")
        if given.get("dataset_name") == Folders.__name__ and isinstance(given.get("source"), list):
            for role in ("source", "target"):
                Folders.prepare(given["root"], role, given[role], self.config)
        elif unused := [key for key in READING_KEYS if key in self.settings]:
            raise TcplError(f"--{unused[0].replace('_', '-')} has no effect without -d Folders.")
        datasets = get_dataset(*positional, **named)
        if self.swaps:
            self._datasets, self._transform = {"source": datasets[0], "target": datasets[1]}, given["val_transform"]
        return datasets

    def _iterator(self, stock: Any, loader: Any, *others: Any, **named: Any) -> Any:
        for role, dataset in self._datasets.items():
            if loader.dataset is dataset:
                self._batches[role] = IndexedBatches(loader)
                return self._batches[role]
        return stock(loader, *others, **named)

    def _new_classifier(self, stock: type, *positional: Any, **named: Any) -> DropInClassifier:
        head, given = self.config.head, inspect.signature(stock).bind(*positional, **named).arguments
        given |= given.pop("kwargs", {})
        if "source" not in self._batches:
            raise self.refusal("it builds its classifier before its source iterator")
        if given.pop("num_blocks", 1) != 1:
            raise self.refusal("our bottleneck has one block, so --num-blocks must be 1")
        if given.pop("head", None) is not None:
            raise self.refusal("on this dataset it keeps the backbone's own ImageNet classifier")
        if "dropout_p" in given:
            given |= options_it_has(head, dropout=given.pop("dropout_p"))
        if "width" in (options := self.config.section(head).model_dump(exclude_unset=True)):
            raise TcplError(f"Set the bottleneck's width with the script's --bottleneck-dim, not --{head}.width.")
        given["num_classes"] -= self._is_open_set
        kind = _ForAnMDDScript if stock.__module__ == "tllib.alignment.mdd" else _ForAScript
        classifier = kind(head=head, **given | options)
        classifier.spare_columns = int(self._is_open_set)
        self._attach(classifier)
        return classifier

    def _attach(self, classifier: DropInClassifier) -> None:
        flags, attach = self._flags, partial(classifier._attach, self._batches["source"], self._transform)
        if self._classifier is not None:  # bsp.py trains a second one on the source alone, and takes its weights
            if "pretrain_epochs" not in flags:
                raise self.refusal("it builds more than one classifier")
            attach(max(1, flags["pretrain_epochs"]) * flags["iters_per_epoch"], None, {"pseudo_labels": False})
            return
        settings = {"unknown": self._is_open_set, "pretrained": not flags.get("scratch")} | self.settings
        attachment = attach(flags["epochs"] * flags["iters_per_epoch"], self._datasets["target"], settings)
        attachment.target_batches, self._classifier = self._batches.get("target"), classifier
        attachment.on_settled = lambda record: print("tcpl:", describe(record))
        if attachment.data.preprocessing is None:
            logger.warning(
                "The script will train, but its log cannot become a run: a run only resizes, crops and normalises RGB "
                "images. For digits, use the domains MNISTRGB, USPSRGB and SVHNRGB with -a dtn."
            )
