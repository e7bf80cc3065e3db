"""From settings to a `Training`: its loss terms, its callbacks and its label store. Every entry point builds here."""

import math
from typing import Any

from torch import Tensor

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.views import Views
from tcpl_plugin.labelers.store import LabelStore
from tcpl_plugin.nn.heads.linear import LinearHead
from tcpl_plugin.nn.losses.base import Loss, LossOptions
from tcpl_plugin.nn.losses.cross_entropy import PseudoLabelCrossEntropy, SourceCrossEntropy
from tcpl_plugin.nn.losses.registry import LOSSES
from tcpl_plugin.nn.pseudo_labeler import ConsistencyPseudoLabeler
from tcpl_plugin.training.callbacks import Projection
from tcpl_plugin.training.centroid_labels import CentroidLabels
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.labelling import LabelerInputs, Labelling
from tcpl_plugin.training.method import Method
from tcpl_plugin.training.training import Training
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.options import count_of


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
    for term in terms.values() if target_size else ():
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
    **fields: Any,
) -> Training:
    """`method` is on the views' device. `fields` are those of `Training` that the settings do not decide."""
    store = LabelStore(len(target or ()), method.classifier.head.num_classes)
    callbacks = [Labelling(config, inputs or LabelerInputs()), Projection()]
    callbacks += [CentroidLabels()] * ("shot" in config.alignments)
    settings: dict[str, Any] = {"steps": config.steps, "batch_size": config.batch_size, "seed": config.seed}
    settings |= {"source_view": config.source_view, "pseudo_label_view": pseudo_label_view(config)}
    if target is not None and config.source_free_epochs:
        settings["source_free_from"] = _source_free_from(config, method, len(target))
    training = Training(method, source, labels, target, store, callbacks=callbacks, **settings | fields)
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
