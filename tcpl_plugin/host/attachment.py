"""What our trainer does around each step, done from inside a classifier in someone else's loop."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tcpl_plugin.config import Config, build_config, flattened
from tcpl_plugin.data.augment import AugmentOptions
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.sampling import batch_at, generator_for
from tcpl_plugin.data.views import ImageViews
from tcpl_plugin.engine.loop import LOG_EVERY, checked_means
from tcpl_plugin.engine.upkeep import Upkeep
from tcpl_plugin.errors import TcplError
from tcpl_plugin.heads.base import HeadOutput, Step
from tcpl_plugin.host.folders import labels_of, parts_of, paths_of, scale_of
from tcpl_plugin.host.source_batches import SourceBatches
from tcpl_plugin.host.transforms import mirrors
from tcpl_plugin.methods.classifier import Classifier
from tcpl_plugin.methods.self_training import SelfTraining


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
        self.classifier, self.batches, self.preprocessing, self.steps = classifier, batches, preprocessing, steps
        self.source_paths, self.labeler = paths_of(batches.dataset), labeler
        self.self_training = labeler and SelfTraining(labeler._config.committee, labeler._config.tsallis)
        self.upkeep: Upkeep | None = None
        self.steps_done, self.images_seen = 0, 0
        self.records: list[dict[str, Any]] = []
        self.on_settled: Callable[[dict[str, Any]], None] = lambda record: None
        self._unlogged: list[dict[str, Tensor]] = []
        self._settled = True

    def step(self, inputs: Tensor) -> tuple[HeadOutput, dict[str, Tensor]] | None:
        """The outputs for `inputs` and our weighted losses; None if the latest source batch has had its step."""
        if (batch := self.batches.take()) is None:
            if self.upkeep is None:
                raise TcplError("Draw the source batches from the iterator that `attach` returned.")
            return None
        images, labels, indices = batch
        upkeep, size, head = self.upkeep or self._start(inputs, images), len(labels), self.classifier.head
        if not self._settled:
            if self.steps_done % LOG_EVERY == 0:
                self._log()
            upkeep.after(self.steps_done)

        parts, pseudo_labels = [inputs], None
        if upkeep.target is not None:
            if len(inputs) == size:
                drawn = batch_at(self.steps_done, size, len(upkeep.target), upkeep.seed, "target")
                parts.append(upkeep.target.weak(drawn, generator_for(upkeep.seed, "views", self.steps_done)))
            strong, pseudo_labels = upkeep.pseudo_labelled_batch(self.steps_done)
            parts.append(strong)
        output = head(self.classifier.backbone(torch.cat(parts)))
        total = len(output.logits)
        target_end = total if pseudo_labels is None else total - len(pseudo_labels)
        step = Step(
            output.rows(0, size),
            labels.to(inputs.device),
            indices.to(inputs.device),
            output.rows(size, target_end) if target_end > size else None,
            None if pseudo_labels is None else output.rows(target_end, total),
            pseudo_labels,
        )
        losses = head.losses(step) | (self.self_training.losses(step) if self.self_training else {})
        with torch.no_grad():
            figures = {"source": torch.nn.functional.cross_entropy(step.source.logits, step.labels)}
            self._unlogged.append(
                {name: value.detach() for name, value in (figures | losses | head.observe(step)).items()}
            )
        self.steps_done, self.images_seen, self._settled = self.steps_done + 1, self.images_seen + total, False
        return output.rows(0, len(inputs)), losses

    def settle(self) -> None:
        """Tie the evidence to real images. A loop validates before it saves, so every checkpoint is explainable."""
        if self.upkeep is not None and not self._settled:
            self._log()
            self.upkeep.after(self.steps_done, force_anchor=True)
            self._settled = True
            self.on_settled(self.records[-1])

    def _log(self) -> None:
        assert self.upkeep is not None
        shares = self.upkeep.store.shares() if self.self_training else {}
        self.records.append(
            {"step": self.steps_done, "losses": checked_means(self._unlogged, self.steps_done), **shares}
        )
        self._unlogged.clear()

    def _start(self, inputs: Tensor, images: Tensor) -> Upkeep:
        device = inputs.device
        if not torch.equal(inputs[: len(images)], images.to(device)):
            warnings.warn(
                "The classifier's input must begin with the source batch, as in cat((x_s, x_t)).", stacklevel=2
            )
        if torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == torch.float16:
            raise TcplError("Our losses join the backward pass unscaled, which a GradScaler would undo. Use bfloat16.")
        scaled = self.preprocessing.scaled
        source = ImageViews(self.source_paths, scaled(scale_of(self.batches.dataset)), AugmentOptions(), device)
        target, committee = None, None
        if self.labeler is not None:
            target = ImageViews(self.labeler._paths, scaled(self.labeler._scale), self.labeler._config.augment, device)
            committee = self.labeler._config.committee
        self.upkeep = Upkeep(
            self.classifier,
            source,
            torch.tensor(labels_of(self.batches.dataset)),
            target,
            committee,
            steps=self.steps,
            batch_size=len(images),
            seed=torch.initial_seed(),
        )
        return self.upkeep
