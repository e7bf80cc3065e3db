"""The names in a script that are swapped for ours. Each hook is first given the function that it replaces."""

import inspect
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.config.settings import READING_KEYS, flattened
from tcpl_plugin.evaluation.verdict import in_words
from tcpl_plugin.nn.classifiers import DropInClassifier, DropInMDDClassifier, TimmFeatures, options_it_has
from tcpl_plugin.nn.registry import HEADS
from tcpl_plugin.tllib.attachment import Attachment
from tcpl_plugin.tllib.batches import (
    Batches,
    FastBatches,
    FastLoader,
    IndexedBatches,
    speed_up,
    speed_up_discriminator,
    training_precision,
)
from tcpl_plugin.tllib.datasets import Folders, LoopDataset, fingerprints
from tcpl_plugin.tllib.loop_data import LoopData
from tcpl_plugin.tllib.patches import script_backbone
from tcpl_plugin.tllib.resuming import Epochs, LogFolder
from tcpl_plugin.tllib.saving import check_can_be_saved, save_run
from tcpl_plugin.tllib.scripts import (
    CLASSIFIER_NAMES,
    obstacle,
    own_alignments,
    refusal,
    script_config,
    script_settings,
    swaps_classifier,
    task_name,
    tllib_commit,
)
from tcpl_plugin.tllib.transforms import augmentation_of, preprocessing_of
from tcpl_plugin.training.builder import build_labeler
from tcpl_plugin.training.trainer import describe
from tcpl_plugin.utils.devices import choose_device, prepare_device
from tcpl_plugin.utils.errors import TcplError

NEVER = -1e4
"""A logit that never wins."""
FREE_TO_CHANGE = {"root", "log", "workers", "print_freq", "epochs", "per_class_eval", "report", "image_cache_gib"}
"""The script's flags and our settings that may differ when it is resumed."""


@dataclass(frozen=True)
class Launch:
    """One command. With no head, pseudo-labels or alignment in `settings`, the script keeps its own classifier."""

    script: Path
    arguments: list[str]
    settings: dict[str, Any]
    options: list[str]
    """Ours, as they were typed."""
    fast: bool
    resume: bool
    overwrite: bool


class _ForAScript(DropInClassifier):
    """Scripts take the softmax of any output, and the open-set ones count a last class that the source lacks."""

    spare_columns = 0

    def forward(self, x: Tensor) -> Any:
        padded = partial(F.pad, pad=(0, self.spare_columns), value=NEVER)
        if not self.training:
            return padded(self.head.probabilities(self.outputs(x)).log().clamp(min=NEVER))
        logits, second = super().forward(x)
        return padded(logits), second


class _ForAnMDDScript(_ForAScript, DropInMDDClassifier):  # type: ignore[misc]
    pass


class Hooks:
    def __init__(self, launch: Launch) -> None:
        self.launch, self.config = launch, script_config(launch.settings)
        self.swaps = swaps_classifier(launch.settings)
        self.refusal = partial(refusal, launch.script.name)
        self._flags: dict[str, Any] = {}
        self._datasets: dict[str, LoopDataset] = {}
        self._batches: dict[str, Batches] = {}
        self._decoded: dict[Any, Any] = {}
        self._attachment: Attachment | None = None
        self._epochs: Epochs | None = None
        self._optimizer: Any = None

    def install(self, names: dict[str, Any]) -> None:
        utils = getattr(names.get("utils"), "__dict__", {})
        reason = obstacle(names)
        self._is_open_set, self._is_plain = "open_set" in utils, reason is None
        if reason and (self.swaps or self.launch.resume):
            raise self.refusal(reason)
        if "main" not in names or "get_model" not in utils:
            if self.launch.settings or self.launch.fast:
                raise self.refusal("it lacks main or utils.get_model")
            return
        self._device = torch.device(names.get("device") or choose_device("auto"))
        asked = self.config.precision if self.launch.fast or "precision" in self.launch.settings else "fp32"
        self._precision = training_precision(asked, self._device)
        hooks: dict[str, Any] = {"main": self._main, "get_dataset": self._get_dataset, "get_model": self._get_model}
        hooks |= dict.fromkeys(["SGD", "Adam", "AdamW"], self._new_optimizer) | {"CompleteLogger": self._new_logger}
        if self._precision == "bf16":
            hooks["DomainDiscriminator"] = self._new_discriminator
        if self._is_plain:
            hooks |= dict.fromkeys(CLASSIFIER_NAMES, self._new_classifier) | {"ForeverDataIterator": self._iterator}
            hooks |= {"train" if "train" in names else "empirical_risk_minimization": self._train}
            hooks |= {"validate": self._validate, "DataLoader": self._new_loader}
        for space in (names, utils):
            space.update({name: partial(hook, space[name]) for name, hook in hooks.items() if name in space})

    def _main(self, main: Callable[[Namespace], None], arguments: Namespace) -> None:
        self._flags, launch = vars(arguments), self.launch
        self._folder = LogFolder(Path(self._flags.get("log", ".")), self.config.head if self.swaps else None)
        if launch.fast:
            prepare_device(choose_device(str(self._device)))
        if self._flags.get("phase", "train") != "train":
            self._folder.check_head("Give the same options.")
            main(arguments)
            return
        identity = self._flags | launch.settings | {"the script": launch.script.name, "--fast": launch.fast}
        identity = {key: str(value) for key, value in identity.items() if key not in FREE_TO_CHANGE}
        identity["the set of our options"] = ", ".join(sorted(launch.settings.keys() - FREE_TO_CHANGE)) or "empty"
        with self._folder.training(launch.resume, launch.overwrite, self.config.weights):
            self._epochs = epochs = Epochs(self._folder.checkpoints, identity, launch.resume)
            if epochs.resumed_epochs > self._flags.get("epochs", 0):
                raise TcplError(f"It has trained for {epochs.resumed_epochs} epochs. Give --epochs at least that.")
            with epochs.writing_whole_files():
                main(arguments)
            if epochs.has_ended:
                self._conclude(epochs)
            elif self.swaps:
                raise TcplError("The script trained no epoch with our classifier, so there is no run to write.")

    def _conclude(self, epochs: Epochs) -> None:
        epochs.load_latest()
        figures = {"latest_h_score" if self._is_open_set else "latest_acc1": epochs.test_accuracy()}
        if self._attachment is None:
            print("tcpl:", *(f"{name} = {value:.1f}" for name, value in figures.items()))
            return
        attachment, folder = self._attachment, self._folder.run
        # The script counts an image without a label as wrong, and has a threshold of its own for other classes.
        counts_as_we_do = not self._is_open_set and not isinstance(self._datasets["target"].first_part, Folders)
        kept = figures if counts_as_we_do else {}
        metrics = save_run(attachment, attachment.data, folder, self._flags["arch"], self._used_settings(), kept)
        if not counts_as_we_do:
            figures = {"latest_acc1": metrics["target_accuracy"], "latest_h_score": metrics["target_h_score"]}
        printed = "".join(f"; {name} = {value:.1f}" for name, value in figures.items() if value is not None)
        print(f"{in_words(metrics, folder.path)}\ntcpl: {folder.path} is now a run{printed}")

    def _used_settings(self) -> dict[str, Any]:
        launch, alignments = self.launch, own_alignments(self.launch.script)
        trained_by = {"script": launch.script.name, "arguments": launch.arguments, "options": launch.options}
        trained_by |= {"tllib_commit": tllib_commit(), "task": task_name(self._flags)}  # type: ignore[dict-item]
        used = script_settings(self._flags, alignments, self._optimizer) | flattened({"trained_by": trained_by})
        known = [*alignments, *self.config.alignments]
        if known:  # a script may have a loss that we do not know
            used["alignment"] = known
        return used | {"precision": self._precision}

    def _train(self, train: Any, *parts: Any) -> None:
        assert self._epochs is not None
        self._epochs.train(train, *parts)

    def _validate(self, validate: Any, *arguments: Any) -> float:
        return validate(*arguments) if self._epochs is None else self._epochs.validate(validate, *arguments)

    def _new_logger(self, stock: type, *arguments: Any, **named: Any) -> Any:
        logger = stock(*arguments, **named)
        logger.checkpoint_directory = str(self._folder.checkpoints)
        return logger

    def _new_optimizer(self, stock: type, *arguments: Any, **named: Any) -> Any:
        optimizer = stock(*arguments, **{"fused": True} | named if self.launch.fast else named)
        self._optimizer = self._optimizer or optimizer
        return optimizer

    def _new_discriminator(self, stock: type, *arguments: Any, **named: Any) -> nn.Module:
        return speed_up_discriminator(stock(*arguments, **named), self._precision)

    def _get_model(self, get_model: Any, *positional: Any, **named: Any) -> Any:
        pool = bool(self._flags.get("no_pool")) and not self.swaps
        backbone = script_backbone(partial(get_model, *positional, **named), self._flags, self.config.weights, pool)
        is_sped_up = self.launch.fast or "precision" in self.launch.settings
        return speed_up(backbone, self._precision) if is_sped_up else backbone

    def _get_dataset(self, get_dataset: Any, *positional: Any, **named: Any) -> Any:
        given = inspect.signature(get_dataset).bind(*positional, **named).arguments
        if self.swaps and given.get("train_target_transform") is not None:
            raise self.refusal("it makes its own views of the target")
        if given.get("dataset_name") == Folders.__name__ and isinstance(given.get("source"), list):
            for role in ("source", "target"):
                Folders.prepare(given["root"], role, given[role], self.config)
        elif unused := [key for key in READING_KEYS if key in self.launch.settings]:
            raise TcplError(f"--{unused[0].replace('_', '-')} has no effect without -d Folders.")
        datasets = get_dataset(*positional, **named)
        if self._is_plain and self._epochs is not None:
            self._epochs.check_images("source", fingerprints(datasets[0], with_labels=True))
            self._epochs.check_images("target", fingerprints(datasets[1], with_labels=False))
        if self._is_plain and (self.swaps or self.launch.fast):
            self._transform = given["val_transform"]
            for role, dataset in zip(["source", "target", "validation", "test"], datasets, strict=False):
                self._datasets[role] = self._known(dataset) or LoopDataset(dataset, role, self._transform)
                self._datasets[role].check_numbered_as(self._datasets["source"])
        return datasets

    def _known(self, dataset: Any) -> LoopDataset | None:
        return next((known for known in self._datasets.values() if known.dataset is dataset), None)

    def _new_loader(self, stock: type, *arguments: Any, **named: Any) -> Any:
        loader = stock(*arguments, **named)
        known = self._known(loader.dataset)
        is_ordinary = not named.keys() & {"sampler", "batch_sampler", "collate_fn"}
        if not self.launch.fast or known is None or not is_ordinary:
            return loader
        return FastLoader.of(loader, known, self._device, self.config.image_cache_gib, self._decoded) or loader

    def _iterator(self, stock: Any, loader: Any, *others: Any, **named: Any) -> Any:
        known = self._known(loader.dataset)
        if known is None or not (self.swaps or isinstance(loader, FastLoader)):
            return stock(loader, *others, **named)
        batches = FastBatches(loader, known.role) if isinstance(loader, FastLoader) else IndexedBatches(loader)
        self._batches[known.role] = batches
        return batches

    def _new_classifier(self, stock: type, *positional: Any, **named: Any) -> nn.Module:
        head = self.config.head
        given = inspect.signature(stock).bind(*positional, **named).arguments
        given |= given.pop("kwargs", {})
        pools = given.get("pool_layer") is not None and not isinstance(given["pool_layer"], nn.Identity)
        if pools and isinstance(given["backbone"], TimmFeatures) and not (self.swaps and HEADS[head].needs_patches):
            given["backbone"].as_given = True
        if not self.swaps:
            return stock(*positional, **named)
        if "source" not in self._batches:
            raise self.refusal("it builds its classifier before its source iterator")
        if given.pop("num_blocks", 1) != 1:
            raise self.refusal("our bottleneck has one block, so --num-blocks must be 1")
        if given.pop("head", None) is not None:
            raise self.refusal("on this dataset it keeps the backbone's own ImageNet classifier")
        if "dropout_p" in given:
            given |= options_it_has(head, dropout=given.pop("dropout_p"))
        if "width" in self.config.section(head).model_fields_set:
            raise TcplError(f"Set the bottleneck's width with the script's --bottleneck-dim, not --{head}.width.")
        given["num_classes"] -= self._is_open_set
        source, target = self._datasets["source"], self._datasets["target"]
        preprocessing = preprocessing_of(self._transform, [source, target])
        data = LoopData(source, target, given["num_classes"], preprocessing, self._decoded)
        options = HEADS[head].sized_for(self.config.section(head), data.labels.bincount(minlength=data.num_classes))
        kind = _ForAnMDDScript if stock.__module__ == "tllib.alignment.mdd" else _ForAScript
        classifier = kind(head=head, **given | options.model_dump(exclude_unset=True))
        classifier.spare_columns = int(self._is_open_set)
        self._attach(classifier, data)
        return classifier

    def _attach(self, classifier: DropInClassifier, data: LoopData) -> None:
        flags, batches = self._flags, self._batches["source"]
        if self._attachment is not None:  # bsp.py trains a second one on the source alone, and takes its weights
            if "pretrain_epochs" not in flags:
                raise self.refusal("it builds more than one classifier")
            steps = max(1, flags["pretrain_epochs"]) * flags["iters_per_epoch"]
            # With other data than the main training's, its steps do not count towards that one's schedule.
            alone = LoopData(self._datasets["source"], None, data.num_classes, data.preprocessing, self._decoded)
            Attachment(classifier, alone, {"pseudo_labels": False, "steps": steps}, batches)
            return
        settings: dict[str, Any] = {"unknown": self._is_open_set, "pretrained": not flags.get("scratch")}
        augment = augmentation_of(data.source_dataset.own_transforms[0])
        if augment:
            settings |= flattened({"augment": augment.model_dump(exclude_unset=True)})
        settings |= self.launch.settings | {"pseudo_labels": self.config.pseudo_labels}
        settings["steps"] = max(1, flags["epochs"] * flags["iters_per_epoch"])
        labeler = build_labeler(script_config(settings)) if self.config.pseudo_labels else None
        self._attachment = Attachment(classifier, data, settings, batches, labeler)
        self._attachment.target_batches = self._batches.get("target")
        self._attachment.on_validation = partial(_print_record, data.source_dataset.class_names(data.num_classes))
        if self._epochs is not None:
            check_can_be_saved(self._attachment, flags["arch"])


def _print_record(names: list[str], record: dict[str, Any]) -> None:
    print("tcpl:", describe(record))
    counts = record.get("accepted_by_class")
    if counts:
        print("tcpl: accepted by class:", ", ".join(f"{name}: {n}" for name, n in zip(names, counts, strict=True)))
