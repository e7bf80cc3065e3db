"""A classifier with its training images: `project`, `explain` and `save`, and the calls that `attach` makes."""

import copy
import logging
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tcpl_plugin.config.settings import Config, build_config, flattened
from tcpl_plugin.data.domains import Images
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.nn.classifiers import DropInClassifier, State, taken
from tcpl_plugin.nn.head import EvidenceHead, HeadOutput
from tcpl_plugin.nn.prototypes import PrototypeHead
from tcpl_plugin.nn.pseudo_labeler import ConsistencyPseudoLabeler
from tcpl_plugin.report.explanation import Explanation
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.migrate import migrate
from tcpl_plugin.tllib.batches import Batches, IndexedBatches, SampledBatch, over_its_subset
from tcpl_plugin.tllib.datasets import LoopDataset
from tcpl_plugin.tllib.loop_data import LoopData
from tcpl_plugin.tllib.saving import LoopExplainer, save_run
from tcpl_plugin.tllib.scripts import IN_ATTACH
from tcpl_plugin.tllib.transforms import mirrors, preprocessing_of, without_random_steps
from tcpl_plugin.training.builder import build_method, build_training
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.labelling import LabelerInputs
from tcpl_plugin.training.passes import Projection, find_suspects
from tcpl_plugin.training.training import LOG_EVERY, Method, Training
from tcpl_plugin.utils.errors import TcplError, suggestion
from tcpl_plugin.utils.features import as_grey, in_process_group

logger = logging.getLogger(__name__)

__all__ = ["Attachment", "attach", "explain", "migrate", "project", "save"]


def attach(
    classifier: DropInClassifier,
    loader: DataLoader[Any],
    transform: Any,
    steps: int,
    labeler: ConsistencyPseudoLabeler | None,
    target: Any,
    settings: dict[str, Any],
) -> Batches:
    for key in settings.keys() - IN_ATTACH:
        raise TcplError(f"`attach` takes {', '.join(IN_ATTACH)}, and not '{key}'.{suggestion(key, IN_ATTACH)}")
    if labeler is not None:
        target = target if labeler.target_dataset is None else labeler.target_dataset
        if target is None:
            raise TcplError("Give the pseudo-labeler its target's Dataset, or give `attach` one with target=.")
        labeler.unknown = settings.setdefault("unknown", labeler.unknown)
        sections = {"committee": labeler.options, "tsallis": labeler.tsallis, "augment": labeler.augment}
        settings |= flattened({name: options.model_dump(exclude_unset=True) for name, options in sections.items()})
        settings |= {"class_shares": labeler.class_shares, "labeler": "auto"}
    if target is None and "unknown" in settings:
        raise TcplError("Other classes are found in a target. Give `attach` a pseudo-labeler or target=.")
    batches = IndexedBatches(over_its_subset(loader))
    data = loop_data(batches.dataset, target, transform, classifier.num_classes)
    Attachment(classifier, data, settings | {"steps": steps, "pseudo_labels": labeler is not None}, batches, labeler)
    return batches


def project(classifier: DropInClassifier, batches: Iterable[Any], transform: Any, target: Any) -> None:
    if classifier.attachment is None or classifier.attachment.batches is None:
        dataset = getattr(over_its_subset(batches), "dataset", None)
        if dataset is None or isinstance(dataset, IterableDataset):
            images, labels = zip(*(batch[:2] for batch in batches), strict=True)
            dataset = TensorDataset(torch.cat(images).cpu(), torch.cat(labels).cpu())
        own_transforms = LoopDataset(dataset, "source", None).own_transforms
        if transform is None and own_transforms:
            transform = without_random_steps(own_transforms[0])
        data = loop_data(dataset, target, transform, classifier.num_classes)
        absent = sorted({*range(data.num_classes)} - {*data.labels.tolist()})
        if absent:
            logger.warning("`project` was given no image of the classes %s, which are now never the answer.", absent)
        Attachment(classifier, data, {"pseudo_labels": False, "image_cache_gib": 0})
    classifier.attachment.project()


def explain(attachment: "Attachment", images: Images) -> list[Explanation]:
    """The projected copy is made again once any weight has changed."""
    versions = attachment.device, [weight._version for weight in attachment.method.classifier.parameters()]
    if attachment.explainer is None or attachment.explainer[0] != versions:
        attachment.explainer = versions, LoopExplainer(attachment)
    return attachment.explainer[1].explain(images)


def save(attachment: "Attachment", out: Path, overwrite: bool, preprocessing: Preprocessing | None) -> dict[str, Any]:
    folder = RunFolder(out.expanduser().absolute())
    data = attachment.data if preprocessing is None else replace(attachment.data, preprocessing=preprocessing)
    with folder.writing(overwrite, advice=", or pass overwrite=True"):
        return save_run(attachment, data, folder)


def loop_data(source: Any, target: Any, transform: Any, num_classes: int) -> LoopData:
    source = LoopDataset(source, "source", transform)
    target = None if target is None else LoopDataset(target, "target", transform)
    preprocessing = preprocessing_of(transform, [source] if target is None else [source, target])
    return LoopData(source, target, num_classes, preprocessing)


class _Grey(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return as_grey(images)


class Attachment:
    """Joins a classifier to its images, and with `batches` to the steps of its loop. It starts work when needed."""

    def __init__(
        self,
        classifier: DropInClassifier,
        data: LoopData,
        settings: dict[str, Any],
        batches: Batches | None = None,
        labeler: ConsistencyPseudoLabeler | None = None,
    ) -> None:
        flips = data.target_dataset is not None and mirrors(data.target_dataset)
        defaults = {"augment.flip": flips, "pretrained": classifier.finetune, "head": classifier.head_name}
        self.settings = defaults | settings
        """Those that are in use. `config` has every other too, at its default."""
        self.config: Config = build_config(self.settings)
        self.backbone, self.data, self.batches = classifier.backbone, data, batches
        grey = [_Grey()] if data.source_dataset.channels == 1 else []
        model = Classifier(nn.Sequential(*grey, classifier.backbone, classifier.pool_layer), classifier.head)
        self.method = build_method(self.config, model, labeler=labeler, target_size=data.target_size)
        self.target_batches: Batches | None = None
        """The loop's own, if it lets us see them."""
        self.on_validation: Callable[[dict[str, Any]], None] = lambda record: None
        self.extra_loss = ExtraLoss()
        self.explainer: tuple[object, LoopExplainer] | None = None
        self.images_seen, self.seconds, self.saw_target = 0, 0.0, batches is None
        self.resumed_from, self._records = 0, list[dict[str, Any]]()
        self.awaits_backward, self._callbacks_due, self._is_copy = False, True, False
        self._stepped_on = None if batches is None else batches.latest
        self._began = 0.0
        loaded = classifier._progress if classifier.attachment is None else {}
        self._loaded = loaded if batches is not None else {}
        classifier.attachment, classifier._progress = self, {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickled classifier must not take its loader and datasets along

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy has its own step and labeler, and shares the data."""
        views = [self.training.source, self.training.target] if self.has_started else []
        target = getattr(self.method.labeler, "target_dataset", None)
        memo |= {id(shared): shared for shared in [self.batches, self.target_batches, self._stepped_on, target, *views]}
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self) | {"explainer": None}, memo))
        twin._is_copy, twin.awaits_backward = True, False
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
        inputs = LabelerInputs(takes_baseline=False)
        method = self.method.to(self.device)
        training = build_training(self.config, method, source, self.data.labels, target, inputs)
        training.seed = torch.initial_seed() % 2**63
        training.records = self._records
        self._restore(training)
        is_before_training = self.batches is not None and training.steps_done == 0
        if is_before_training and self.config.starts_trained and isinstance(training.classifier.head, EvidenceHead):
            training.suspects = find_suspects(training)  # before the backbone has learned the wrong labels
        return training

    def step(self, inputs: Tensor) -> HeadOutput | None:
        """The outputs for `inputs`, which carry our losses; None if the latest source batch has had its step."""
        if self.batches is None:
            return None
        latest = self.batches.latest
        if latest is self._stepped_on or latest is None:
            if not self._began and not self._is_copy:
                raise TcplError("Draw the source batches from the iterator that `attach` returned.")
            self.saw_target = True
            return None
        if not self._begins_with(inputs, latest):
            return None
        training, self._stepped_on, size = self.training, latest, len(latest.labels)
        if not torch.equal(latest.labels.cpu().long(), training.labels[latest.indices]):
            raise TcplError("A source batch has other labels than its dataset gave before. They must stay the same.")
        if not self._began:
            training.batch_size, self._began = size, time.monotonic() - self.seconds
            if training.steps_done >= training.steps:  # a finished training's weights start a new one
                training.steps_done, self._callbacks_due = 0, True
        if self._callbacks_due and not self.awaits_backward:  # which needs the weights as they were
            training.run_callbacks()
        if in_process_group() and isinstance(training.classifier.head, PrototypeHead):
            distributed.broadcast(training.classifier.head.prototypes.data, 0)  # each rank projects for itself
        brought, known = {"source": inputs[:size]}, {"labels": latest.labels, "images": latest.indices}
        if len(inputs) > size:
            brought["target"], self.saw_target = inputs[size:], True
            if self.target_batches is not None and self.target_batches.latest is not None:
                known["target_images"] = self.data.target_rows[self.target_batches.latest.indices]
        output, losses, figures = self.method(training.batch(brought, **known))
        training.count_step(losses | figures)
        self.images_seen = self.images_seen + len(output.logits)
        self.seconds = time.monotonic() - self._began
        self._callbacks_due, self.explainer = True, None
        del losses["source"]  # the loop has its own
        return self._carrying(output.rows(0, len(inputs)), losses)

    @torch.inference_mode(False)
    def before_validation(self) -> None:
        """Project the evidence onto real images. A loop validates before it saves, so its checkpoints explain."""
        # pada.py validates between a forward pass and its backward pass, which needs the weights as they were.
        if self._began and self._callbacks_due and not self.awaits_backward:
            training, due = self.training, Projection.steps(self.training)
            record, self._callbacks_due = training.run_callbacks(log=True), False
            if training.steps_done >= min(due, default=0) and training.steps_done not in {*due, training.steps}:
                self.project()
            if record:
                self.on_validation(record)

    @torch.inference_mode(False)
    def project(self) -> None:
        Projection.project(self.training)
        self.explainer = None

    def concluded(self, data: LoopData) -> Training:
        """A copy whose head is projected on `data`, as at the end. The training itself goes on undisturbed."""
        training, classifier = self.training, self.method.classifier
        training.store_pseudo_labels()
        method = Method(Classifier(classifier.backbone, copy.deepcopy(classifier.head)), {}, self.method.labeler)
        method.needs = self.method.needs
        ended = replace(training, method=method, store=copy.deepcopy(training.store))
        if self.device != self._views_device or data is not self.data:
            ended.source, ended.target = data.views(self.config, self.device)
        Projection.project(ended)
        return ended

    def progress(self) -> State:
        """All but the classifier's weights that the next step depends on. Its keys and shapes never change."""
        if self.batches is None:
            return {}
        if not self.has_started and self._loaded:
            return self._loaded
        numbers = {"data": 0, "step": 0, "seed": 0, "callbacks_due": self._callbacks_due, "saw_target": self.saw_target}
        suspects = torch.full((len(self.data.source_dataset),), -1)
        answers = torch.full((self.data.target_size,), -1)
        if self.has_started:
            training = self.training
            training.store_pseudo_labels()
            numbers |= {"data": self.data.identity, "step": training.steps_done, "seed": training.seed}
            suspects = suspects if training.suspects is None else training.suspects.long()
            answers = training.store.answers
        state = {name: torch.tensor(int(number)) for name, number in numbers.items()}
        state |= {"suspects": suspects.to(torch.int8), "pseudo_labels": answers}
        return state | {
            key: value for key, value in self.method.state_dict().items() if not key.startswith("classifier.")
        }

    def load(self, progress: State) -> None:
        self._loaded, self.explainer = progress, None
        if self.has_started:
            self._restore(self.training)

    def history(self) -> dict[str, Any]:
        """What only the run's log and metrics need."""
        return {"records": self._records, "seconds": self.seconds, "images_seen": self.images_seen}

    def resume(self, history: dict[str, Any]) -> None:
        """Go on from the progress that was loaded, even if some images have gone since."""
        self._records[:] = history["records"]
        self.seconds, self.images_seen = history["seconds"], history["images_seen"]
        self.resumed_from = int(self._loaded["step"])

    def _restore(self, training: Training) -> None:
        loaded, self._loaded = dict(self._loaded), {}
        if not loaded:
            return
        if loaded["data"] != self.data.identity:
            if not self.resumed_from:
                return
            del loaded["suspects"], loaded["pseudo_labels"]  # each has a row for an image
        training.steps_done, training.seed = int(loaded["step"]), int(loaded["seed"])
        self._callbacks_due = bool(loaded["callbacks_due"])
        self.saw_target = bool(loaded["saw_target"])
        if "suspects" in loaded and (loaded["suspects"] >= 0).all():
            training.suspects = loaded["suspects"].cpu().bool()
        if "pseudo_labels" in loaded:
            training.store.replace(loaded["pseudo_labels"].cpu())
        self.method.terms.load_state_dict(taken(loaded, "terms."), strict=False)
        if self.method.labeler is not None:
            self.method.labeler.load_state_dict(taken(loaded, "labeler."), strict=False)

    def _begins_with(self, inputs: Tensor, drawn: SampledBatch) -> bool:
        """A copy, such as a mean teacher, may be shown other images. For the classifier itself that is an error."""
        # Comparing waits for the device, so it is done only as often as the losses are read.
        is_compared = self._is_copy or not self._began or self.training.steps_done % LOG_EVERY == 0
        is_as_drawn = drawn.images._version == drawn.version
        if is_as_drawn and (not is_compared or torch.equal(inputs[: len(drawn.images)], drawn.images.to(inputs))):
            return True
        if self._is_copy:
            return False
        raise TcplError(
            "The classifier's input must begin with the source batch just as it was drawn, or it would learn that "
            "batch's labels for other images. Put the source first, as in torch.cat([x_s, x_t]), and augment in "
            "the dataset's transform."
        )

    def _carrying(self, output: HeadOutput, losses: dict[str, Tensor]) -> HeadOutput:
        if not output.logits.requires_grad:
            return output
        zero = self.extra_loss.carrier(torch.stack(list(losses.values())).sum()) if losses else 0
        output = output._replace(logits=output.logits + zero, features=output.features + zero)
        output.logits.register_hook(lambda gradient: setattr(self, "awaits_backward", False))
        self.awaits_backward = True
        return output


@dataclass(eq=False)
class _Offer:
    loss: Tensor | None
    """None once the loop has taken it, or a backward pass has."""


class ExtraLoss:
    """tllib's loops have no slot for another loss, so ours is added to the outputs unless the loop takes it."""

    def __init__(self) -> None:
        self._offers: list[weakref.ref[_Offer]] = []  # each lives as long as the graph of its outputs
        self._latest: _Offer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ExtraLoss, ()  # a graph cannot be copied

    def carrier(self, loss: Tensor) -> Tensor:
        """A zero to add to the outputs. A backward pass through it minimises `loss` at weight 1."""
        kind = loss.device.type
        in_fp16 = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16
        offer = self._latest = _Offer(loss)
        self._offers = [*(earlier for earlier in self._offers if earlier()), weakref.ref(offer)]

        def weight(gradient: Tensor) -> Tensor:
            is_untaken, offer.loss = offer.loss is not None, None
            if is_untaken and in_fp16:
                raise TcplError(
                    "A GradScaler would undo our unscaled losses. Add classifier.extra_loss() to your loss."
                )
            return torch.full_like(gradient, is_untaken)

        zero = loss - loss.detach()
        zero.register_hook(weight)
        return zero

    def take(self) -> Tensor | int:
        """The sum of the losses that are on offer."""
        total: Tensor | int = 0
        for offer in (reference() for reference in self._offers):
            if offer is not None and offer.loss is not None:
                total, offer.loss = total + offer.loss, None
        return total
