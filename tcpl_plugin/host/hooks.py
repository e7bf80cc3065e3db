"""The names in a script that are swapped for ours, and what takes their place."""

import functools
import inspect
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from tcpl_plugin.config import READING_KEYS, build_config
from tcpl_plugin.engine.loop import describe
from tcpl_plugin.engine.run_folder import RunFolder
from tcpl_plugin.errors import TcplError
from tcpl_plugin.heads import HEADS
from tcpl_plugin.host.attachment import ConsistencyPseudoLabeler
from tcpl_plugin.host.classifiers import DropInClassifier, DropInMddClassifier
from tcpl_plugin.host.folders import Folders, parts_of
from tcpl_plugin.host.log_folder import ScriptData, check_same_head, is_from_a_script, write_run
from tcpl_plugin.host.precision import speed_up
from tcpl_plugin.host.registration import TimmBackbone
from tcpl_plugin.host.source_batches import SourceBatches
from tcpl_plugin.host.transforms import RGB_ONLY

# The modules whose classifier we can stand in for, and in which form.
FORMS: dict[str, type[DropInClassifier]] = {
    **{f"tllib.alignment.{name}": DropInClassifier for name in ("dann", "cdan", "dan", "jan", "bsp")},
    "tllib.alignment.mdd": DropInMddClassifier,
    "tllib.normalization.afn": DropInClassifier,
    "tllib.self_training.mcc": DropInClassifier,
    "tllib.modules.classifier": DropInClassifier,
}
SELF_TRAINING_SECTIONS = ("committee", "tsallis", "augment")


def is_launcher_setting(key: str) -> bool:
    """Whether a recipe key means anything in a script, which has its own flags for the rest."""
    general = ("head", "pseudo_labels", "weights", "precision", "report", *READING_KEYS)
    return key.partition(".")[0] in (*general, *HEADS, *SELF_TRAINING_SECTIONS)


class Hooks:
    """With neither a head nor pseudo-labels in `settings`, the script keeps its own classifier."""

    def __init__(self, script_name: str, settings: dict[str, Any]) -> None:
        self.script_name, self.settings = script_name, {"head": "linear", "pseudo_labels": False} | settings
        self.config = build_config(self.settings)
        self.swaps_classifier = "head" in settings or self.config.pseudo_labels
        in_effect = [self.config.head] * self.swaps_classifier + [*SELF_TRAINING_SECTIONS] * self.config.pseudo_labels
        for key in settings:
            if (section := key.rpartition(".")[0]) and section not in in_effect:
                switch = f"--head {section}" if section in HEADS else "--pseudo-labels on"
                raise TcplError(f"--{key.replace('_', '-')} has no effect without {switch}.")
        self._arguments = Namespace()
        self._data: ScriptData | None = None
        self._batches: SourceBatches | None = None
        self._classifiers: list[DropInClassifier] = []

    def refusal(self, reason: str) -> TcplError:
        return TcplError(
            f"{self.script_name} cannot take our options: {reason}. These can: dann.py, cdan.py, mdd.py, erm.py, "
            "dan.py, jan.py, afn.py, bsp.py, mcc.py and copies of them. With no options, any script runs as it is."
        )

    def install(self, names: dict[str, Any]) -> None:
        utils = names.get("utils")
        if self.swaps_classifier:
            key = "ImageClassifier" if "ImageClassifier" in names else "Classifier"
            if getattr(names.get(key), "__module__", None) not in FORMS:
                raise self.refusal("its classifier is not one that we can stand in for")
            if not {"main", "ForeverDataIterator"} <= names.keys() or not hasattr(utils, "get_dataset"):
                raise self.refusal("it lacks main, ForeverDataIterator or utils.get_dataset")
            names[key] = self._classifier_maker(names[key])
            names["ForeverDataIterator"] = self._iterator_maker(names["ForeverDataIterator"])
            vars(utils)["get_dataset"] = self._dataset_watcher(vars(utils)["get_dataset"])
        if hasattr(utils, "get_dataset"):
            vars(utils)["get_dataset"] = self._folders_preparer(vars(utils)["get_dataset"])
        if "main" in names and hasattr(utils, "get_model"):
            vars(utils)["get_model"] = self._backbone_maker(vars(utils)["get_model"])
            names["main"] = self._around_main(names["main"])
        elif self.settings.keys() & {"weights", "precision"}:
            raise self.refusal("it lacks main or utils.get_model")

    def check_acted(self) -> None:
        if self.swaps_classifier and not self._classifiers:
            raise self.refusal("it never built its classifier")

    def _section(self, name: str) -> dict[str, Any]:
        return {key.partition(".")[2]: value for key, value in self.settings.items() if key.startswith(f"{name}.")}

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
                    started = time.monotonic()
                    main(arguments)
                    self.check_acted()
                    assert self._data is not None
                    seconds = time.monotonic() - started
                    write_run(folder, self._classifiers[0], self._data, arguments, self.settings, seconds)

        return hooked

    def _backbone_maker(self, get_model: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
        def build(model_name: str, pretrain: bool) -> nn.Module:
            arguments, factory = vars(self._arguments), vars(get_model.__globals__["models"]).get(model_name)
            if not isinstance(factory, TimmBackbone):
                if self.config.weights is not None:
                    raise TcplError("--weights needs a timm name with its tag after -a, such as resnet50.a1_in1k.")
                return get_model(model_name, pretrain)
            size = arguments.get("resize_size", 224) if arguments.get("val_resizing") == "res." else 224
            backbone = factory(pretrain, size, self.config.weights)
            if arguments.get("no_pool") and not self.swaps_classifier:
                backbone.register_forward_hook(lambda module, inputs, maps: maps.mean((2, 3)))
            return backbone

        def make(model_name: str, pretrain: bool = True) -> nn.Module:
            backbone = build(model_name, pretrain)
            if "precision" in self.settings:
                speed_up(backbone, self.config.precision)
            return backbone

        return make

    def _folders_preparer(self, get_dataset: Callable[..., Any]) -> Callable[..., Any]:
        def prepare(*positional: Any, **named: Any) -> Any:
            given = inspect.signature(get_dataset).bind(*positional, **named).arguments
            if given.get("dataset_name") == Folders.__name__ and isinstance(given.get("source"), list):
                Folders.prepare(given["root"], given["source"], given["target"], self.config)
            elif unused := [key for key in READING_KEYS if key in self.settings]:
                raise TcplError(f"--{unused[0].replace('_', '-')} has no effect without -d Folders.")
            return get_dataset(*positional, **named)

        return prepare

    def _dataset_watcher(self, get_dataset: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(get_dataset)
        def watch(*positional: Any, **named: Any) -> Any:
            given = inspect.signature(get_dataset).bind(*positional, **named).arguments
            if given.get("train_target_transform") is not None:
                raise self.refusal("it makes its own views of the target")
            datasets = get_dataset(*positional, **named)
            if any(getattr(part, "mode", None) == "L" for domain in datasets[:2] for part in parts_of(domain)):
                raise TcplError(RGB_ONLY)
            self._data = ScriptData(datasets[0], datasets[1], given["val_transform"], list(datasets[5]))
            return datasets

        return watch

    def _iterator_maker(self, iterator_type: Callable[..., Any]) -> Callable[..., Any]:
        def make(loader: Any, *others: Any, **named: Any) -> Any:
            if self._data is None or loader.dataset is not self._data.source:
                return iterator_type(loader, *others, **named)
            self._batches = SourceBatches(loader)
            return self._batches

        return make

    def _classifier_maker(self, stock: type) -> Callable[..., DropInClassifier]:
        name = self.config.head
        kind = type(f"{name.title()}Classifier", (FORMS[stock.__module__],), {"head_name": name})

        def make(backbone: nn.Module, num_classes: int, *afn_blocks: int, **named: Any) -> DropInClassifier:
            if self._data is None or self._batches is None:
                raise self.refusal("it builds its classifier before its source iterator")
            if next((part.in_channels for part in backbone.modules() if isinstance(part, nn.Conv2d)), 3) == 1:
                raise TcplError(RGB_ONLY)
            if afn_blocks not in [(), (1,)]:
                raise self.refusal("our bottleneck has one block, so --num-blocks must be 1")
            if "dropout_p" in named:
                named["dropout"] = named.pop("dropout_p")
            options = self._section(name)
            if "width" in options:
                raise TcplError(f"Set the bottleneck's width with the script's --bottleneck-dim, not --{name}.width.")
            classifier = kind(backbone, num_classes, **named | options)
            self._attach(classifier, self._data, self._batches)
            return classifier

        return make

    def _attach(self, classifier: DropInClassifier, data: ScriptData, batches: SourceBatches) -> None:
        arguments, labeler = self._arguments, None
        # bsp.py builds a second classifier, to train on the source alone before the first takes its weights.
        if self._classifiers and not hasattr(arguments, "pretrain_epochs"):
            raise self.refusal("it builds more than one classifier")
        epochs = arguments.pretrain_epochs if self._classifiers else arguments.epochs
        if self.config.pseudo_labels and not self._classifiers:
            sections = {"tsallis": self._section("tsallis"), "augment": self._section("augment")}
            labeler = ConsistencyPseudoLabeler(data.target, **self._section("committee"), **sections)
        classifier.attach(batches, data.val_transform, epochs * arguments.iters_per_epoch, labeler)
        assert classifier._attachment is not None
        classifier._attachment.on_settled = lambda record: print("tcpl:", describe(record))
        self._classifiers.append(classifier)
