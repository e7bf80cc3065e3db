"""A run in progress, whoever owns the loop: the batches that its steps need, and what happens between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tcpl_plugin.data.views import Views
from tcpl_plugin.labelers.store import LabelStore
from tcpl_plugin.nn.pseudo_labeler import ConsistencyPseudoLabeler
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.method import PSEUDO_LABELS, Batch, Method
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.errors import diverged
from tcpl_plugin.utils.features import Encoded, concatenated
from tcpl_plugin.utils.sampling import batch_at, generator_for
from tcpl_plugin.utils.transfer import send

LOG_EVERY = 10


class Callback:
    """What happens between steps. Subclass it, and write either method or both.

    Example:
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter("logs")

        class Board(tcpl_plugin.Callback):
            def on_log(self, training, record):
                for name, value in record["losses"].items():
                    writer.add_scalar(f"loss/{name}", value, record["step"])

        tcpl_plugin.train("photos", "sketches", out="run", callbacks=[Board()])
    """

    def on_step(self, training: "Training") -> None:
        """After each step, of which `training.steps_done` have been taken; and with 0, before the first."""

    def on_log(self, training: "Training", record: dict[str, Any]) -> None:
        """Every ten steps. `record` is a line of log.jsonl: the `step`, and the mean `losses` since the last."""


@dataclass(eq=False)
class Training:
    """What a callback is given. `training_indices` are the source images that batches are drawn from."""

    method: Method
    source: Views
    labels: Tensor
    target: Views | None
    store: LabelStore
    steps: int
    batch_size: int
    seed: int
    callbacks: Sequence[Callback] = ()
    training_indices: Tensor | None = None
    source_view: str = "weak"
    pseudo_label_view: str = "strong"
    citable: Tensor | None = None
    """Marks the images that may become evidence, if not all may: the labelled ones, and after them the target's."""
    suspects: Tensor | None = None
    """Marks the labelled images whose labels looked wrong before training."""
    labelled_target: Sequence[int] = ()
    """The labelled images that are of the target's domain."""
    source_free_from: int | None = None
    """If set, the steps before this one draw only the source, and the others all but the source."""
    dtype: torch.dtype = torch.float32
    steps_done: int = 0
    records: list[dict[str, Any]] = field(default_factory=list)
    _unlogged: list[dict[str, Tensor]] = field(default_factory=list)
    _target_images: Tensor | None = None
    _unstored: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def classifier(self) -> Classifier:
        return self.method.classifier

    @property
    def device(self) -> torch.device:
        return next(self.method.parameters()).device

    @property
    def self_trains(self) -> bool:
        return self.method.labeler is not None or "pseudo_labelled" in self.method.needs

    def views(self, part: str) -> Views:
        views = self.source if part == "source" else self.target
        assert views is not None
        return views

    def epochs(self, views: Views) -> float:
        return self.steps * self.batch_size * ranks.count() / len(views)

    def stage(self, step: int) -> range:
        """The steps that share this one's data and its schedule of learning rates."""
        if (turn := self.source_free_from) is None:
            return range(self.steps)
        return range(turn) if step < turn else range(turn, self.steps)

    def drawn(self, step: int) -> dict[str, tuple[Tensor, Tensor | None]]:
        """This rank's images in each part of a step, with their labels."""
        turn, size, parts = ranks.turn(step), self.batch_size, dict[str, tuple[Tensor, Tensor | None]]()
        needs = self.method.needs
        if self.source_free_from is not None:
            needs = {"source"} if step < self.source_free_from else needs - {"source"}
        if "source" in needs:
            pool = torch.arange(len(self.source)) if self.training_indices is None else self.training_indices
            images = pool[batch_at(turn, size, len(pool), self.seed, "source")]
            parts["source"] = images, self.labels[images]
        if "target" in needs:
            parts["target"] = batch_at(turn, size, len(self.views("target")), self.seed, "target"), None
        if "pseudo_labelled" in needs:
            parts["pseudo_labelled"] = self.store.draw(size, generator_for(self.seed, "pseudo-labelled", turn))
        return parts

    def batch(self, given: Mapping[str, Encoded] | None = None, **known: Tensor) -> Batch:
        """The next step's. Someone else's loop has `given` some parts, and knows their labels."""
        turn, parts = ranks.turn(self.steps_done), dict(given or {})
        generator, drawn = generator_for(self.seed, "views", turn), self.drawn(self.steps_done)
        for name, (images, labels) in ((name, part) for name, part in drawn.items() if name not in parts):
            views = self.views(name)
            if name == "pseudo_labelled":
                parts[name] = getattr(views, self.pseudo_label_view)(images, generator_for(self.seed, "strong", turn))
                known |= {"pseudo_labels": labels}  # type: ignore[dict-item]
            else:
                parts[name] = getattr(views, self.source_view if name == "source" else "weak")(images, generator)
                known |= {"target_images": images} if labels is None else {"labels": labels, "images": images}
        sizes = {name: len(part if isinstance(part, Tensor) else part.pooled) for name, part in parts.items()}
        self._target_images = known.get("target_images")
        strong_views: list[Encoded] = []
        if (labeler := self.method.labeler) is not None and {"source", "target"} <= parts.keys():
            if isinstance(parts["source"], Tensor) and self.source_view == "weak":
                parts["source"] = labeler.augment_source(parts["source"])
            labeler.begin_step(self.store.num_classes)
            strong_views = self._strong_views(labeler, parts["target"])
        known = {name: send(values, self.device) for name, values in known.items()}
        return Batch(concatenated(list(parts.values())), sizes, known, strong_views)

    def count_step(self, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        # Copied, since a CUDA graph writes every step's outputs to the same memory.
        self._unlogged.append({name: value.detach().clone() for name, value in losses.items()})
        labels = self._unlogged[-1].pop(PSEUDO_LABELS, None)
        if labels is not None and self._target_images is not None:
            self._unstored.append((self._target_images, labels))
        self.steps_done += 1
        return self._unlogged[-1]

    def run_callbacks(self, log: bool = False) -> dict[str, Any] | None:
        """Once the optimizer has stepped. Returns a new record now and then: reading losses waits for the device."""
        losses = self._mean_losses() if self._unlogged and (log or self.steps_done % LOG_EVERY == 0) else None
        if self.method.labeler is not None and self.steps_done < self.steps:
            self.method.labeler.propose_if_due(self.store.num_classes)
        for callback in self.callbacks:
            callback.on_step(self)
        if losses is None:
            return None
        self.store_pseudo_labels()
        self.records.append({"step": self.steps_done, "losses": losses, **self.acceptance()})
        for callback in self.callbacks:
            callback.on_log(self, self.records[-1])
        return self.records[-1]

    def acceptance(self) -> dict[str, Any]:
        """The share of the target whose pseudo-label is accepted, and each class's count of such labels."""
        count, labeler = self.store.num_classes, self.method.labeler
        if labeler is not None:
            return {
                "accepted": labeler.queue.accepted_share(count),
                "accepted_by_class": labeler.accepted_counts(count),
            }
        if not self.self_trains:
            return {}
        labels = self.store.answers[self.store.accepted]
        share = len(labels) / len(self.store.answers)
        return {"accepted": share, "accepted_by_class": labels.bincount(minlength=count).tolist()}

    def store_pseudo_labels(self) -> None:
        """Note each image's latest label from the steps. It waits for the device, so it is not done at each of them."""
        steps, self._unstored = self._unstored, []
        for images, labels in steps:
            self.store.update(ranks.gathered(images.cpu()), ranks.gathered(labels.cpu()))

    def check_weights(self) -> None:
        if not torch.stack([parameter.isfinite().all() for parameter in self.method.parameters()]).all():
            raise diverged(f"The weights stopped being finite by step {self.steps_done}")

    def _strong_views(self, labeler: ConsistencyPseudoLabeler, inputs: Encoded) -> list[Encoded]:
        """Cached features cannot be augmented, so their views are cached too."""
        if self.pseudo_label_view == "weak":
            return [inputs]
        if isinstance(inputs, Tensor):
            return [*labeler.strong_views(inputs)]
        assert self._target_images is not None
        count, generator = labeler.options.views, generator_for(self.seed, "strong", ranks.turn(self.steps_done))
        members = [(self.steps_done + member) % count for member in range(count)]  # the first is trained on
        return [self.views("target").strong(self._target_images, generator, member) for member in members]

    def _mean_losses(self) -> dict[str, float]:
        names = list(self._unlogged[-1])  # a new stage has other losses
        steps, self._unlogged = [losses for losses in self._unlogged if list(losses) == names], []
        values = torch.stack([losses[name] for losses in steps for name in names]).view(len(steps), -1).cpu()
        if len(faults := (~values.isfinite()).nonzero()):
            raise diverged(f"The '{names[faults[0, 1]]}' loss stopped being finite by step {self.steps_done}")
        return dict(zip(names, values.mean(0).tolist(), strict=True))
