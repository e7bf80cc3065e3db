"""The names in a script that are swapped for ours, and what takes their place."""

import functools
import inspect
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.config.settings import READING_KEYS
from tcpl_plugin.data.datasets import innermost
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.tllib.batches import IndexedBatches
from tcpl_plugin.tllib.classifiers import DropInClassifier, DropInMDDClassifier, options_it_has
from tcpl_plugin.tllib.folders import Folders
from tcpl_plugin.tllib.log_folder import check_same_head, is_from_a_script, save_as_run
from tcpl_plugin.tllib.precision import speed_up
from tcpl_plugin.tllib.registration import TimmBackbone
from tcpl_plugin.tllib.scripts import CLASSIFIER_NAMES, MDD, obstacle, refusal
from tcpl_plugin.tllib.settings import script_config, swaps_classifier
from tcpl_plugin.training.loop import describe
from tcpl_plugin.utils.errors import TcplError

RGB_ONLY = (
    "Our heads take RGB images, so the data, the backbone, --norm-mean and --norm-std all need three channels. "
    "For digits, use the domains MNISTRGB, USPSRGB and SVHNRGB with: "
    "-a dtn --resize-size 32 --norm-mean 0.5 0.5 0.5 --norm-std 0.5 0.5 0.5"
)
NEVER = -1e4
"""A logit that never wins."""


class ScriptData(NamedTuple):
    """What the script's `get_dataset` was given and gave."""

    source: Any
    target: Any
    val_transform: Any
    is_open_set: bool


class _ForAScript(DropInClassifier):
    """Scripts take the softmax of any output, and the open-set ones count a last class that the source lacks."""

    spare_columns = 0

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        padded = functools.partial(F.pad, pad=(0, self.spare_columns), value=NEVER)
        if not self.training:
            return padded(self.head.probabilities(self._look(x)).log().clamp(min=NEVER))
        logits, second = super().forward(x)
        return padded(logits), second


class _ForAnMDDScript(_ForAScript, DropInMDDClassifier):
    pass


class Hooks:
    """With no head, pseudo-labels or alignment in `settings`, the script keeps its own classifier."""

    def __init__(self, script_name: str, settings: dict[str, Any]) -> None:
        self.script_name, self.config = script_name, script_config(settings)
        self.settings = settings | {"pseudo_labels": self.config.pseudo_labels}
        self.swaps_classifier = swaps_classifier(settings)
        self._arguments = Namespace()
        self._data: ScriptData | None = None
        self._batches: dict[str, IndexedBatches] = {}
        self._classifiers: list[DropInClassifier] = []

    def refusal(self, reason: str) -> TcplError:
        return refusal(self.script_name, reason)

    def install(self, names: dict[str, Any]) -> None:
        utils = names.get("utils")
        if self.swaps_classifier:
            if reason := obstacle(names):
                raise self.refusal(reason)
            names.update({key: self._classifier_maker(names[key]) for key in CLASSIFIER_NAMES if key in names})
            names["ForeverDataIterator"] = self._iterator_maker(names["ForeverDataIterator"])
        if hasattr(utils, "get_dataset"):
            vars(utils)["get_dataset"] = self._dataset_watcher(vars(utils)["get_dataset"], hasattr(utils, "open_set"))
        if "main" in names and hasattr(utils, "get_model"):
            vars(utils)["get_model"] = self._backbone_maker(vars(utils)["get_model"])
            names["main"] = self._around_main(names["main"])
        elif self.settings.keys() & {"weights", "precision"}:
            raise self.refusal("it lacks main or utils.get_model")

    def check_acted(self) -> None:
        if self.swaps_classifier and not self._classifiers:
            raise self.refusal("it never built its classifier")

    def _around_main(self, main: Callable[[Namespace], None]) -> Callable[[Namespace], None]:
        def hooked(arguments: Namespace) -> None:
            self._arguments = arguments
            folder = RunFolder(Path(getattr(arguments, "log", ".")).absolute())
            if getattr(arguments, "phase", "train") != "train":
                check_same_head(folder, self.config.head if self.swaps_classifier else None)
                main(arguments)
            elif not self.swaps_classifier:
                if folder.model.exists():
                    raise TcplError(f"{folder.path} holds a run of ours. Give the baseline another --log.")
                main(arguments)
            else:
                # A script writes over its own earlier logs, but a run of `tcpl train` is not the script's to replace.
                given = vars(arguments)
                domains = [
                    name for key in ("source", "target") if isinstance(given.get(key), list) for name in given[key]
                ]
                inputs = [self.config.weights, *(Path(given.get("root", ""), name) for name in domains)]
                with folder.writing(is_from_a_script(folder), inputs):
                    main(arguments)
                    self.check_acted()
                    save_as_run(folder, self._classifiers[0], arguments)

        return hooked

    def _backbone_maker(self, get_model: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
        def build(model_name: str, *positional: Any, **named: Any) -> nn.Module:
            arguments, factory = vars(self._arguments), vars(get_model.__globals__["models"]).get(model_name)
            if not isinstance(factory, TimmBackbone):
                if self.config.weights is not None:
                    raise TcplError("--weights needs a timm name with its tag after -a, such as resnet50.a1_in1k.")
                return get_model(model_name, *positional, **named)
            size = arguments.get("resize_size", 224) if arguments.get("val_resizing") == "res." else 224
            given = inspect.signature(get_model).bind(model_name, *positional, **named).arguments
            backbone = factory(given.get("pretrain", True), size, self.config.weights)
            if arguments.get("no_pool") and not self.swaps_classifier:
                backbone.register_forward_hook(lambda module, inputs, maps: maps.mean((2, 3)))
            return backbone

        def make(*positional: Any, **named: Any) -> nn.Module:
            backbone = build(*positional, **named)
            if "precision" in self.settings:
                speed_up(backbone, self.config.precision)
            return backbone

        return make

    def _dataset_watcher(self, get_dataset: Callable[..., Any], is_open_set: bool) -> Callable[..., Any]:
        def watch(*positional: Any, **named: Any) -> Any:
            given = inspect.signature(get_dataset).bind(*positional, **named).arguments
            if self.swaps_classifier and given.get("train_target_transform") is not None:
                raise self.refusal("it makes its own views of the target")
            if given.get("dataset_name") == Folders.__name__ and isinstance(given.get("source"), list):
                for role in ("source", "target"):
                    Folders.prepare(given["root"], role, given[role], self.config)
            elif unused := [key for key in READING_KEYS if key in self.settings]:
                raise TcplError(f"--{unused[0].replace('_', '-')} has no effect without -d Folders.")
            datasets = get_dataset(*positional, **named)
            if self.swaps_classifier:
                if any(getattr(innermost(domain, 0)[0], "mode", None) == "L" for domain in datasets[:2]):
                    raise TcplError(RGB_ONLY)
                self._data = ScriptData(datasets[0], datasets[1], given["val_transform"], is_open_set)
            return datasets

        return watch

    def _iterator_maker(self, iterator_type: Callable[..., Any]) -> Callable[..., Any]:
        def make(loader: Any, *others: Any, **named: Any) -> Any:
            for role in ("source", "target"):
                if loader.dataset is getattr(self._data, role, None):
                    self._batches[role] = IndexedBatches(loader)
                    return self._batches[role]
            return iterator_type(loader, *others, **named)

        return make

    def _classifier_maker(self, stock: type) -> Callable[..., DropInClassifier]:
        name, kind = self.config.head, _ForAnMDDScript if stock.__module__ == MDD else _ForAScript

        def make(*positional: Any, **named: Any) -> DropInClassifier:
            given = inspect.signature(stock).bind(*positional, **named).arguments
            given |= given.pop("kwargs", {})
            if self._data is None or "source" not in self._batches:
                raise self.refusal("it builds its classifier before its source iterator")
            layers = given["backbone"].modules()
            if next((part.in_channels for part in layers if isinstance(part, nn.Conv2d)), 3) == 1:
                raise TcplError(RGB_ONLY)
            if given.pop("num_blocks", 1) != 1:
                raise self.refusal("our bottleneck has one block, so --num-blocks must be 1")
            if given.pop("head", None) is not None:
                raise self.refusal("on this dataset it keeps the backbone's own ImageNet classifier")
            if "dropout_p" in given:
                given |= options_it_has(name, dropout=given.pop("dropout_p"))
            options = self.config.section(name).model_dump(exclude_unset=True)
            if "width" in options:
                raise TcplError(f"Set the bottleneck's width with the script's --bottleneck-dim, not --{name}.width.")
            given["num_classes"] -= self._data.is_open_set
            classifier = kind(head=name, **given | options)
            classifier.spare_columns = int(self._data.is_open_set)
            self._attach(classifier, self._data)
            return classifier

        return make

    def _attach(self, classifier: DropInClassifier, data: ScriptData) -> None:
        arguments = self._arguments
        settings: dict[str, Any]
        # bsp.py builds a second classifier, to train on the source alone before the first takes its weights.
        if self._classifiers and not hasattr(arguments, "pretrain_epochs"):
            raise self.refusal("it builds more than one classifier")
        if self._classifiers:
            epochs, target, settings = max(1, arguments.pretrain_epochs), None, {"pseudo_labels": False}
        else:
            pretrained = not getattr(arguments, "scratch", False)
            epochs, target = arguments.epochs, data.target
            settings = {"unknown": data.is_open_set, "pretrained": pretrained} | self.settings
        steps = epochs * arguments.iters_per_epoch
        attachment = classifier._attach(self._batches["source"], data.val_transform, steps, target, settings)
        attachment.target_batches = None if target is None else self._batches.get("target")
        attachment.on_settled = lambda record: print("tcpl:", describe(record))
        self._classifiers.append(classifier)
