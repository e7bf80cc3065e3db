"""What our trainer does around each step, done from inside a classifier in someone else's loop."""

import copy
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from tcpl_plugin.config.settings import Config, build_config, flattened
from tcpl_plugin.data.sampling import generator_for, sample_by_class
from tcpl_plugin.heads.base import HeadOutput
from tcpl_plugin.losses.cross_entropy import SourceCrossEntropy
from tcpl_plugin.tllib.loop_data import LoopData
from tcpl_plugin.tllib.source_batches import SourceBatches
from tcpl_plugin.training.callbacks import Projection
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.labelling import SOURCE_SAMPLE, Knowledge
from tcpl_plugin.training.method import Method
from tcpl_plugin.training.parts import alignment_terms, label_store, own_callbacks, self_training_terms
from tcpl_plugin.training.passes import pooled_features
from tcpl_plugin.training.training import Training
from tcpl_plugin.utils.errors import TcplError

Progress = dict[str, Tensor]


class ConsistencyPseudoLabeler:
    """Self-training on the target, to hand to a classifier's `attach`. The target's labels are never trained on.

    Args:
        target_dataset: Any Dataset of images or of (image, label) pairs.
        labeler: "consensus", the default, or "committee" for TCPL's with Tsallis entropy.
        **options: A recipe's `committee` keys. `refreshes` and `weight` serve either labeler, and any other chooses
            the committee. `tsallis` and `augment` take their sections as dictionaries. Strong views are mirrored if
            the dataset's own transform mirrors.

    Example:
        labeler = tcpl_plugin.ConsistencyPseudoLabeler(target_dataset)
        batches = classifier.attach(source_loader, val_transform, 3000, labeler)
    """

    def __init__(self, target_dataset: Any, *, labeler: str | None = None, **options: Any) -> None:
        sections = {name: options.pop(name, {}) for name in ("tsallis", "augment")}
        self._target = target_dataset
        self._settings = flattened({"committee": options, **sections} | ({"labeler": labeler} if labeler else {}))
        build_config(self._settings)


class _ShuffledKnowledge(Knowledge):
    def source_features(self, training: Training, count: int = SOURCE_SAMPLE) -> tuple[Tensor, Tensor]:
        """A loop's source is often sorted by class, so its first images are no fair sample."""
        order = torch.randperm(len(training.labels), generator=generator_for(0, "source sample"))
        rows = order[sample_by_class(training.labels[order], count)].sort().values
        return pooled_features(training.classifier, training.source, rows), training.labels[rows]


class Attachment:
    """Ties a classifier to the source batches of its loop. It starts work when first needed, on the head's device."""

    def __init__(self, classifier: Classifier, batches: SourceBatches, data: LoopData, config: Config) -> None:
        self.batches, self.data, self.config, head = batches, data, config, classifier.head
        terms = {"source": SourceCrossEntropy(head.features_dim, head.num_classes)}
        self.method = Method(classifier, terms | alignment_terms(config, head) | self_training_terms(config, head))
        self.knowledge = _ShuffledKnowledge()
        self.on_settled: Callable[[dict[str, Any]], None] = lambda record: None
        self.images_seen, self.seconds, self.saw_target = 0, 0.0, False
        self.awaits_backward, self._callbacks_due, self._is_copy = False, True, False
        self._loaded: Progress = {}
        self._stepped_on, self._began = batches.latest, 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickled classifier must not take its loader and datasets along

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy has its own step and pseudo-labels, and shares the data."""
        views = [self.training.source, self.training.target] if self.has_started else []
        memo |= {id(shared): shared for shared in [self.batches, self._stepped_on, *views]}
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo) | {"_is_copy": True, "awaits_backward": False})
        return twin

    @property
    def has_started(self) -> bool:
        return "training" in vars(self)

    @cached_property
    def training(self) -> Training:
        data, config, head = self.data, self.config, self.method.classifier.head
        device = self._views_device = next(head.parameters()).device
        source, target = data.views(config, device)
        store, seed = label_store(config, len(target or ()), head.num_classes), torch.initial_seed() % 2**63
        schedule = config.steps, config.batch_size, seed, own_callbacks(config, self.knowledge)
        training = Training(self.method.to(device), source, data.labels, target, store, *schedule)
        training.pseudo_label_view = "weak" if config.pseudo_label_view == "weak" else "strong"
        self._restore(training)
        return training

    def step(self, inputs: Tensor) -> tuple[HeadOutput, dict[str, Tensor]] | None:
        """The outputs for `inputs` and our weighted losses; None if the latest source batch has had its step."""
        if (latest := self.batches.latest) is self._stepped_on or latest is None:
            if not self._began and not self._is_copy:
                raise TcplError("Draw the source batches from the iterator that `attach` returned.")
            self.saw_target = True
            return None
        images, labels, indices = latest
        if (self._is_copy or not self._began) and not torch.equal(inputs[: len(images)], images.to(inputs.device)):
            if self._is_copy:  # such as a mean teacher, which is shown other images
                return None
            message = "The classifier's input must begin with the source batch, as in cat((x_s, x_t))."
            warnings.warn(message, stacklevel=2)
        training, self._stepped_on = self.training, latest
        if not torch.equal(labels.cpu().long(), training.labels[indices]):
            raise TcplError("A source batch has other labels than its dataset gave before. They must stay the same.")
        if not self._began:
            training.batch_size, self._began = len(images), time.monotonic() - self.seconds
            if training.steps_done >= training.steps:  # a finished training's weights start a new one
                training.steps_done, self._callbacks_due = 0, True
        if self._callbacks_due:
            training.run_callbacks()
        parts = {"source": inputs[: len(labels)], "target": inputs[len(labels) :]}
        batch = training.batch({name: part for name, part in parts.items() if len(part)}, labels=labels, images=indices)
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

    def concluded(self, as_stored: bool = False) -> Training:
        """A copy whose head is projected, as at the end. The training itself goes on undisturbed."""
        training, data, classifier = self.training, self.data, self.method.classifier
        method = Method(Classifier(classifier.backbone, copy.deepcopy(classifier.head)), {})
        method.needs, device = self.method.needs, next(classifier.head.parameters()).device
        ended = replace(training, method=method, store=copy.deepcopy(training.store))
        if device != self._views_device or (as_stored and not data.transform.is_stored_exactly):
            ended.source, ended.target = data.views(self.config, device, as_stored)
        Projection.project(ended)
        return ended

    def progress(self) -> Progress:
        """All but the classifier's weights that the next step depends on."""
        if not self.has_started:
            return self._loaded
        training = self.training
        numbers = {"data": self.data.identity, "step": training.steps_done, "seed": training.seed}
        numbers |= {"callbacks_due": self._callbacks_due, "saw_target": self.saw_target}
        parts = training.store.state_dict(prefix="store.") | self.method.terms.state_dict(prefix="terms.")
        return {name: torch.tensor(int(number)) for name, number in numbers.items()} | parts

    def load(self, progress: Progress) -> None:
        self._loaded = progress
        if self.has_started:
            self._restore(self.training)

    def _restore(self, training: Training) -> None:
        loaded, self._loaded = self._loaded, {}
        if not loaded or loaded["data"] != self.data.identity:
            return
        training.steps_done, training.seed = int(loaded["step"]), int(loaded["seed"])
        self._callbacks_due, self.saw_target = bool(loaded["callbacks_due"]), bool(loaded["saw_target"])
        for prefix, part in {"store.": training.store, "terms.": self.method.terms}.items():
            own = {name.removeprefix(prefix): value for name, value in loaded.items() if name.startswith(prefix)}
            part.load_state_dict(own, strict=False)
