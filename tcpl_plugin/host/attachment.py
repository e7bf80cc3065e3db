"""What our trainer does around each step, done from inside a classifier in someone else's loop."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tcpl_plugin.config import Config, build_config, flattened
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.views import ImageViews
from tcpl_plugin.engine.callbacks import Projection
from tcpl_plugin.engine.classifier import Classifier
from tcpl_plugin.engine.method import Method
from tcpl_plugin.engine.training import Training
from tcpl_plugin.errors import TcplError
from tcpl_plugin.heads.base import HeadOutput
from tcpl_plugin.host.folders import labels_of, parts_of, paths_of, scale_of
from tcpl_plugin.host.source_batches import SourceBatches
from tcpl_plugin.host.transforms import mirrors
from tcpl_plugin.losses.cross_entropy import SourceCrossEntropy
from tcpl_plugin.parts import label_store, own_callbacks, self_training_terms


class ConsistencyPseudoLabeler:
    """TCPL's committee and Tsallis entropy, to hand to a classifier's `attach`. It keeps only the target's paths.

    `options` are a recipe's `committee` keys, such as `threshold=0.9`; `tsallis` and `augment` take their sections as
    dictionaries. Strong views are mirrored if the dataset's own transform mirrors.
    """

    def __init__(self, target_dataset: Any, **options: Any) -> None:
        sections = {name: options.pop(name, {}) for name in ("tsallis", "augment")}
        flips = mirrors(getattr(parts_of(target_dataset)[0], "transform", None))
        self._config: Config = build_config({"augment.flip": flips} | flattened({"committee": options, **sections}))
        self._paths, self._scale = paths_of(target_dataset), scale_of(target_dataset)


class Attachment:
    """Ties a classifier to the source batches of its loop. It starts work at the first step, on that step's device."""

    def __init__(
        self,
        classifier: Classifier,
        batches: SourceBatches,
        preprocessing: Preprocessing,
        steps: int,
        labeler: ConsistencyPseudoLabeler | None,
    ) -> None:
        self.batches, self.preprocessing, self.steps, self.labeler = batches, preprocessing, steps, labeler
        self.config = labeler._config if labeler else build_config({"pseudo_labels": False})
        head, self.source_paths = classifier.head, paths_of(batches.dataset)
        terms = {"source": SourceCrossEntropy(head.features_dim, head.num_classes)}
        self.method = Method(classifier, terms | self_training_terms(self.config, head))
        self.training: Training | None = None
        self.on_settled: Callable[[dict[str, Any]], None] = lambda record: None
        self.images_seen, self._callbacks_due = 0, True

    def step(self, inputs: Tensor) -> tuple[HeadOutput, dict[str, Tensor]] | None:
        """The outputs for `inputs` and our weighted losses; None if the latest source batch has had its step."""
        if (taken := self.batches.take()) is None:
            if self.training is None:
                raise TcplError("Draw the source batches from the iterator that `attach` returned.")
            return None
        images, labels, indices = taken
        training = self.training = self.training or self._start(inputs, images)
        if self._callbacks_due:
            training.run_callbacks()
        parts = {"source": inputs[: len(labels)], "target": inputs[len(labels) :]}
        batch = training.batch({name: part for name, part in parts.items() if len(part)}, labels=labels, images=indices)
        output, losses, figures = self.method(batch)
        training.count_step(losses | figures)
        self.images_seen, self._callbacks_due = self.images_seen + len(output.logits), True
        del losses["source"]  # the loop has its own
        return output.rows(0, len(inputs)), losses

    def settle(self) -> None:
        """Tie the evidence to real images. A loop validates before it saves, so its checkpoints can explain."""
        if (training := self.training) is not None and self._callbacks_due:
            record, self._callbacks_due = training.run_callbacks(log=True), False
            due = Projection.steps(training)
            if training.steps_done >= min(due, default=0) and training.steps_done not in {*due, training.steps}:
                Projection.project(training)
            self.on_settled(record or {})

    def _start(self, inputs: Tensor, images: Tensor) -> Training:
        device, config, scaled = inputs.device, self.config, self.preprocessing.scaled
        if not torch.equal(inputs[: len(images)], images.to(device)):
            warnings.warn(
                "The classifier's input must begin with the source batch, as in cat((x_s, x_t)).", stacklevel=2
            )
        if torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == torch.float16:
            raise TcplError("Our losses join the backward pass unscaled, which a GradScaler would undo. Use bfloat16.")
        source = ImageViews(self.source_paths, scaled(scale_of(self.batches.dataset)), config.augment, device)
        target = ImageViews(it._paths, scaled(it._scale), config.augment, device) if (it := self.labeler) else None
        labels, store = (
            torch.tensor(labels_of(self.batches.dataset)),
            label_store(config, len(target or ()), self.method.classifier.head.num_classes),
        )
        schedule = self.steps, len(images), torch.initial_seed()
        return Training(self.method, source, labels, target, store, *schedule, own_callbacks(config))
