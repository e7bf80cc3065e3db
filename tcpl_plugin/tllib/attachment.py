"""What our trainer does around each step, done from inside a classifier in someone else's loop."""

import copy
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from tcpl_plugin.config.settings import build_config
from tcpl_plugin.nn.heads.base import HeadOutput
from tcpl_plugin.nn.heads.evidence import EvidenceHead
from tcpl_plugin.tllib.batches import IndexedBatches
from tcpl_plugin.tllib.datasets import LoopDataset
from tcpl_plugin.tllib.loop_data import LoopData
from tcpl_plugin.tllib.state import State, taken
from tcpl_plugin.tllib.transforms import mirrors, preprocessing_of
from tcpl_plugin.training.builder import build_method, build_training
from tcpl_plugin.training.callbacks import Projection
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.method import Method
from tcpl_plugin.training.passes import find_suspects
from tcpl_plugin.training.training import LOG_EVERY, Training
from tcpl_plugin.utils.errors import TcplError

Settings = dict[str, Any]


class Attachment:
    """Ties a classifier to the source batches of its loop. It starts work when first needed, on the model's device."""

    def __init__(
        self, model: Classifier, batches: IndexedBatches, target: Any, transform: Any, settings: Settings, loaded: State
    ) -> None:
        if target is None and "unknown" in settings:
            raise TcplError("Other classes are found in a target. Give `attach` a pseudo-labeler or target=.")
        source = LoopDataset(batches.dataset, "source", transform)
        target = None if target is None else LoopDataset(target, "target", transform)
        preprocessing = preprocessing_of(transform, [source] if target is None else [source, target])
        self.data = LoopData(source, target, model.head.num_classes, preprocessing)
        self.config = build_config({"augment.flip": target is not None and mirrors(target)} | settings)
        self.batches, self.method = batches, build_method(self.config, model)
        self.target_batches: IndexedBatches | None = None
        """The loop's own, if it lets us see them."""
        self.on_settled: Callable[[dict[str, Any]], None] = lambda record: None
        self.images_seen, self.seconds, self.saw_target = 0, 0.0, False
        self.awaits_backward, self._callbacks_due, self._is_copy = False, True, False
        self._loaded, self._stepped_on, self._began = loaded, batches.latest, 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickled classifier must not take its loader and datasets along

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy has its own step and pseudo-labels, and shares the data."""
        views = [self.training.source, self.training.target] if self.has_started else []
        memo |= {id(shared): shared for shared in [self.batches, self.target_batches, self._stepped_on, *views]}
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo) | {"_is_copy": True, "awaits_backward": False})
        return twin

    @property
    def has_started(self) -> bool:
        return "training" in vars(self)

    @property
    def device(self) -> torch.device:
        return next(self.method.classifier.parameters()).device

    @cached_property
    def training(self) -> Training:
        self._views_device = self.device
        source, target = self.data.views(self.config, self.device)
        method, seed = self.method.to(self.device), torch.initial_seed() % 2**63
        training = build_training(self.config, method, source, self.data.labels, target, seed=seed)
        self._restore(training)
        if self.config.starts_trained and isinstance(training.classifier.head, EvidenceHead):
            training.suspects = find_suspects(training)  # before the backbone has learned the wrong labels
        return training

    def step(self, inputs: Tensor) -> tuple[HeadOutput, dict[str, Tensor]] | None:
        """The outputs for `inputs` and our weighted losses; None if the latest source batch has had its step."""
        if (latest := self.batches.latest) is self._stepped_on or latest is None:
            if not self._began and not self._is_copy:
                raise TcplError("Draw the source batches from the iterator that `attach` returned.")
            self.saw_target = True
            return None
        images, labels, indices = latest
        # Comparing waits for the device, so it is done only as often as the losses are read.
        is_checked = self._is_copy or not self._began or self.training.steps_done % LOG_EVERY == 0
        if is_checked and not torch.equal(inputs[: len(images)], images.to(inputs)):
            if self._is_copy:  # such as a mean teacher, which is shown other images
                return None
            raise TcplError(
                "The classifier's input must begin with the source batch just as it was drawn, or it would learn that "
                "batch's labels for other images. Put the source first, as in torch.cat([x_s, x_t]), and augment in "
                "the dataset's transform."
            )
        training, self._stepped_on = self.training, latest
        if not torch.equal(labels.cpu().long(), training.labels[indices]):
            raise TcplError("A source batch has other labels than its dataset gave before. They must stay the same.")
        if not self._began:
            training.batch_size, self._began = len(images), time.monotonic() - self.seconds
            if training.steps_done >= training.steps:  # a finished training's weights start a new one
                training.steps_done, self._callbacks_due = 0, True
        if self._callbacks_due:
            training.run_callbacks()
        brought, known = {"source": inputs[: len(labels)]}, {"labels": labels, "images": indices}
        if len(inputs) > len(labels):
            brought["target"] = inputs[len(labels) :]
            if self.target_batches is not None and self.target_batches.latest is not None:
                known["target_images"] = self.data.target_rows[self.target_batches.latest[2]]
        batch = training.batch(brought, **known)
        output, losses, figures = self.method(batch)
        training.count_step(losses | figures)
        self.images_seen, self.seconds = self.images_seen + len(output.logits), time.monotonic() - self._began
        self.saw_target |= len(inputs) > len(labels)
        self.awaits_backward, self._callbacks_due = output.logits.requires_grad, True
        del losses["source"]  # the loop has its own
        return output.rows(0, len(inputs)), losses

    def on_backward(self, gradient: Tensor) -> None:
        self.awaits_backward = False

    @torch.inference_mode(False)
    def settle(self) -> None:
        """Tie the evidence to real images. A loop validates before it saves, so its checkpoints can explain."""
        # pada.py validates between a forward pass and its backward pass, which needs the weights as they were.
        if self._began and self._callbacks_due and not self.awaits_backward:
            training, due = self.training, Projection.steps(self.training)
            record, self._callbacks_due = training.run_callbacks(log=True), False
            if training.steps_done >= min(due, default=0) and training.steps_done not in {*due, training.steps}:
                Projection.project(training)
            if record:
                self.on_settled(record)

    def concluded(self, data: LoopData) -> Training:
        """A copy whose head is projected on `data`, as at the end. The training itself goes on undisturbed."""
        training, classifier = self.training, self.method.classifier
        method = Method(Classifier(classifier.backbone, copy.deepcopy(classifier.head)), {})
        method.needs = self.method.needs
        ended = replace(training, method=method, store=copy.deepcopy(training.store))
        if self.device != self._views_device or data is not self.data:
            ended.source, ended.target = data.views(self.config, self.device)
        Projection.project(ended)
        return ended

    def progress(self) -> State:
        """All but the classifier's weights that the next step depends on."""
        if not self.has_started:
            return self._loaded
        training = self.training
        numbers = {"data": self.data.identity, "step": training.steps_done, "seed": training.seed}
        numbers |= {"callbacks_due": self._callbacks_due, "saw_target": self.saw_target}
        parts = training.store.state_dict(prefix="store.") | self.method.terms.state_dict(prefix="terms.")
        parts |= {} if training.suspects is None else {"suspects": training.suspects}
        return {name: torch.tensor(int(number)) for name, number in numbers.items()} | parts

    def load(self, progress: State) -> None:
        self._loaded = progress
        if self.has_started:
            self._restore(self.training)

    def _restore(self, training: Training) -> None:
        loaded, self._loaded = dict(self._loaded), {}
        if not loaded or loaded["data"] != self.data.identity:
            return
        training.steps_done, training.seed = int(loaded["step"]), int(loaded["seed"])
        self._callbacks_due, self.saw_target = bool(loaded["callbacks_due"]), bool(loaded["saw_target"])
        training.suspects = loaded["suspects"].cpu().bool() if "suspects" in loaded else training.suspects
        training.store.load_state_dict(taken(loaded, "store."), strict=False)
        self.method.terms.load_state_dict(taken(loaded, "terms."), strict=False)
