"""A run in progress, whoever owns the loop: the batches and the losses of its steps, and what happens between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tcpl_plugin.data.views import Views
from tcpl_plugin.labelers.criteria import Predictions
from tcpl_plugin.nn.head import HeadOutput, Step
from tcpl_plugin.nn.losses import Loss
from tcpl_plugin.nn.pseudo_labeler import ConsistencyPseudoLabeler, running_statistics_kept
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.store import LabelStore
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.errors import TcplError, diverged
from tcpl_plugin.utils.features import Encoded, concatenated, send
from tcpl_plugin.utils.sampling import UNSET, batch_at, generator_for

PSEUDO_LABELS = "pseudo-labels"
"""Among a step's figures, the labels that the pseudo-labeler accepted, with UNSET for the others."""

LOG_EVERY = 10


class Batch(NamedTuple):
    inputs: Encoded
    sizes: dict[str, int]
    """The parts of `inputs` in order, by their names in `Step`."""
    known: dict[str, Tensor]
    """The rest of `Step`."""
    strong_views: Sequence[Encoded] = ()
    """Of the target, for the pseudo-labeler."""


class Method(nn.Module):
    """All inputs go through the network in one pass, so that batch norm sees both domains, as in tllib."""

    def __init__(
        self, classifier: Classifier, terms: dict[str, Loss], labeler: ConsistencyPseudoLabeler | None = None
    ) -> None:
        super().__init__()
        self.classifier = classifier
        self.terms = nn.ModuleDict(terms)
        self.labeler = labeler
        self.needs = {part for term in terms.values() for part in term.needs}
        if labeler is not None:  # the target's own batch is then the pseudo-labelled one
            self.needs = (self.needs | {"source", "target"}) - {"pseudo_labelled"}

    def forward(self, batch: Batch) -> tuple[HeadOutput, dict[str, Tensor], dict[str, Tensor]]:
        """The head's output, the weighted losses whose sum is minimised, and other figures for the log."""
        head = self.classifier.head
        output = head(self.classifier.encode(batch.inputs))
        parts = zip(batch.sizes.items(), accumulate(batch.sizes.values()), strict=True)
        step = Step(**{name: output.rows(end - size, end) for (name, size), end in parts}, **batch.known)
        losses: dict[str, Tensor] = {}
        figures = {}
        if self.labeler is not None and batch.strong_views:
            seen = step.target.logits, step.target.features, step.source.features, step.labels
            with running_statistics_kept(self.classifier, len(step.target.logits)):
                losses, mask, labels = self.labeler.losses(self._predictions, batch.strong_views, *seen)
            figures[PSEUDO_LABELS] = labels.masked_fill(mask == 0, UNSET)
            step = step._replace(pseudo_labelled=step.target, pseudo_labels=figures[PSEUDO_LABELS])
        terms: Any = self.terms.items()
        able = {name: term for name, term in terms if all(getattr(step, part) is not None for part in term.needs)}
        for more in ({name: term.weight * term.loss(step) for name, term in able.items()}, head.losses(step)):
            shared = [name for name in more if name in losses]
            if shared:
                raise TcplError(f"Two of the losses are called '{shared[0]}'. Rename one.")
            losses = losses | more
        return output, losses, figures | head.observe(step)

    def _predictions(self, inputs: Encoded) -> Predictions:
        head = self.classifier.head
        output = head(self.classifier.encode(inputs))
        return Predictions(output.logits, lambda: head.nearest_class(output), output.features)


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
    """What a callback is given. `training_indices` are the source images that batches are sampled from."""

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
        switch = self.source_free_from
        if switch is None:
            return range(self.steps)
        return range(switch) if step < switch else range(switch, self.steps)

    def sampled(self, step: int) -> dict[str, tuple[Tensor, Tensor | None]]:
        """This rank's images in each part of a step, with their labels."""
        rank_step = ranks.rank_step(step)
        size = self.batch_size
        parts = dict[str, tuple[Tensor, Tensor | None]]()
        needs = self.method.needs
        if self.source_free_from is not None:
            needs = {"source"} if step < self.source_free_from else needs - {"source"}
        if "source" in needs:
            pool = torch.arange(len(self.source)) if self.training_indices is None else self.training_indices
            images = pool[batch_at(rank_step, size, len(pool), self.seed, "source")]
            parts["source"] = images, self.labels[images]
        if "target" in needs:
            parts["target"] = batch_at(rank_step, size, len(self.views("target")), self.seed, "target"), None
        if "pseudo_labelled" in needs:
            parts["pseudo_labelled"] = self.store.sample(size, generator_for(self.seed, "pseudo-labelled", rank_step))
        return parts

    def batch(self, given: Mapping[str, Encoded] | None = None, **known: Tensor) -> Batch:
        """The next step's. Someone else's loop has `given` some parts, and knows their labels."""
        rank_step, parts = ranks.rank_step(self.steps_done), dict(given or {})
        generator = generator_for(self.seed, "views", rank_step)
        sampled = self.sampled(self.steps_done)
        for name, (images, labels) in sampled.items():
            if name in parts:
                continue
            views = self.views(name)
            if name == "pseudo_labelled":
                parts[name] = getattr(views, self.pseudo_label_view)(
                    images, generator_for(self.seed, "strong", rank_step)
                )
                known |= {"pseudo_labels": labels}  # type: ignore[dict-item]
            else:
                parts[name] = getattr(views, self.source_view if name == "source" else "weak")(images, generator)
                known |= {"target_images": images} if labels is None else {"labels": labels, "images": images}
        sizes = {name: len(part if isinstance(part, Tensor) else part.pooled) for name, part in parts.items()}
        self._target_images = known.get("target_images")
        strong_views: list[Encoded] = []
        labeler = self.method.labeler
        if labeler is not None and {"source", "target"} <= parts.keys():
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
        count = labeler.options.views
        generator = generator_for(self.seed, "strong", ranks.rank_step(self.steps_done))
        members = [(self.steps_done + member) % count for member in range(count)]  # the first is trained on
        return [self.views("target").strong(self._target_images, generator, member) for member in members]

    def _mean_losses(self) -> dict[str, float]:
        names = list(self._unlogged[-1])  # a new stage has other losses
        steps = [losses for losses in self._unlogged if list(losses) == names]
        self._unlogged = []
        values = torch.stack([losses[name] for losses in steps for name in names]).view(len(steps), -1).cpu()
        faults = (~values.isfinite()).nonzero()
        if len(faults):
            raise diverged(f"The '{names[faults[0, 1]]}' loss stopped being finite by step {self.steps_done}")
        return dict(zip(names, values.mean(0).tolist(), strict=True))
