"""From settings to a `Training`: its loss terms, its callbacks and its label store. Every entry point builds here."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.views import Views
from tcpl_plugin.nn.linear import LinearHead
from tcpl_plugin.nn.losses import Loss, LossOptions, PseudoLabelCrossEntropy, SourceCrossEntropy
from tcpl_plugin.nn.pseudo_labeler import ConsistencyPseudoLabeler
from tcpl_plugin.nn.registry import LOSSES
from tcpl_plugin.training.classifier import Classifier, ModelCard
from tcpl_plugin.training.labelling import CentroidLabels, LabelerInputs, Labelling, labelling_of
from tcpl_plugin.training.passes import Projection
from tcpl_plugin.training.store import LabelStore
from tcpl_plugin.training.task import Task
from tcpl_plugin.training.training import Method, Training
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.options import count_of


@dataclass(frozen=True)
class Experiment:
    """All of one run in memory, from before its first step until it is written."""

    config: Config
    task: Task
    classifier: Classifier
    """Takes images. The training's own shares its head, and with a frozen backbone takes cached features."""
    card: ModelCard
    training: Training
    test: tuple[Views, Tensor | None] | None = None
    """The views of the task's test images, and the baseline's class for each."""
    adapted_by_a_loop: bool = False
    """Whether a loop that is not ours adapted it, whatever `training` did."""

    @property
    def is_adapted(self) -> bool:
        return self.adapted_by_a_loop or bool(self.training.method.needs - {"source"}) or bool(self.task.labels_given)

    @property
    def encoded_target(self) -> tuple[Classifier, Views]:
        """The training's views of the target, and the classifier that takes them."""
        return self.classifier.on(self.training.classifier.backbone), self.training.views("target")

    @property
    def baseline(self) -> np.ndarray | None:
        """The baseline's class for each target image, if there is a fair baseline."""
        return self.training.store.baseline.numpy() if labelling_of(self.training).has_baseline else None


def build_method(
    config: Config,
    classifier: Classifier,
    has_labels: bool = True,
    labeler: ConsistencyPseudoLabeler | None = None,
    target_size: int = 0,
) -> Method:
    """The classifier with its loss terms. With no `labeler`, pseudo-labels are given to the whole target at once."""
    shape = classifier.head.features_dim, classifier.head.num_classes
    terms: dict[str, Loss] = {"source": SourceCrossEntropy(*shape)} if has_labels else {}
    for name in config.alignments:  # in the log, a lone alignment is called `alignment`
        terms["alignment" if len(config.alignments) == 1 else name] = LOSSES[name](*shape, config.section(name))
    if config.pseudo_labels and labeler is None:
        weight = 1 if config.committee.weight is None else config.committee.weight
        terms["pseudo_label"] = PseudoLabelCrossEntropy(*shape, LossOptions(trade_off=weight))
    if target_size:
        for term in terms.values():
            term.prepare(target_size)
    return Method(classifier, terms, labeler)


def build_labeler(config: Config, seed: int | None = None) -> ConsistencyPseudoLabeler:
    options = config.committee.model_dump() | {
        name: config.section(name).model_dump() for name in ("tsallis", "augment")
    }
    if config.labeler not in ("auto", "committee"):
        options["proposer"] = config.labeler
    return ConsistencyPseudoLabeler(class_shares=config.class_shares, unknown=config.unknown, seed=seed, **options)


def build_training(
    config: Config,
    method: Method,
    source: Views,
    labels: Tensor,
    target: Views | None,
    inputs: LabelerInputs | None = None,
) -> Training:
    """`method` is on the views' device."""
    store = LabelStore(len(target or ()), method.classifier.head.num_classes)
    callbacks = [Labelling(config, inputs or LabelerInputs()), Projection()]
    if "shot" in config.alignments:
        callbacks.append(CentroidLabels())
    training = Training(method, source, labels, target, store, config.steps, config.batch_size, config.seed, callbacks)
    training.source_view = config.source_view
    training.pseudo_label_view = pseudo_label_view(config)
    if target is not None and config.source_free_epochs:
        training.source_free_from = _source_free_from(config, method, len(target))
    if method.labeler is not None:
        refreshes = method.labeler.options.refreshes
        method.labeler.fit_schedule(training.steps, refreshes and count_of(refreshes, training.epochs(source)))
    return training


def _source_free_from(config: Config, method: Method, target_size: int) -> int:
    terms: Any = method.terms.values()
    if not isinstance(method.classifier.head, LinearHead) or all(term.needs != ("target",) for term in terms):
        raise TcplError("--source-free-epochs needs --head linear, and a loss on the target alone, such as shot.")
    steps = math.ceil(config.source_free_epochs * target_size / (config.batch_size * ranks.count()))
    return config.steps - min(steps, config.steps - 1 if config.epochs else config.steps // 2)


def pseudo_label_view(config: Config) -> str:
    if config.pseudo_label_view != "auto":
        return config.pseudo_label_view
    return "weak" if config.freeze_backbone and not config.uses_committee else "strong"
