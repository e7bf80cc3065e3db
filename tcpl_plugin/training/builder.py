"""From settings to a `Training`: its loss terms, its callbacks and its label store. Every entry point builds here."""

import math
from typing import Any

from torch import Tensor

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.views import Views
from tcpl_plugin.labelers.committee import CRITERIA
from tcpl_plugin.labelers.store import LabelStore
from tcpl_plugin.nn.heads.linear import LinearHead
from tcpl_plugin.nn.losses import LOSSES, Loss
from tcpl_plugin.nn.losses.base import LossOptions
from tcpl_plugin.nn.losses.cross_entropy import PseudoLabelCrossEntropy, SourceCrossEntropy
from tcpl_plugin.nn.losses.tsallis import Tsallis
from tcpl_plugin.training.callbacks import Projection
from tcpl_plugin.training.centroid_labels import CentroidLabels
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.labelling import Committee, LabelerInputs, Labelling
from tcpl_plugin.training.method import Method
from tcpl_plugin.training.training import Training
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.errors import TcplError


def build_method(config: Config, classifier: Classifier, has_labels: bool = True) -> Method:
    """The classifier with its loss terms. In the log, a lone alignment is called `alignment`."""
    shape = classifier.head.features_dim, classifier.head.num_classes
    terms: dict[str, Loss] = {"source": SourceCrossEntropy(*shape)} if has_labels else {}
    for name in config.alignments:
        terms["alignment" if len(config.alignments) == 1 else name] = LOSSES[name](*shape, config.section(name))
    if config.pseudo_labels:
        terms["pseudo_label"] = PseudoLabelCrossEntropy(*shape, LossOptions(trade_off=config.committee.weight))
    if config.uses_committee and (config.class_shares == "even" or config.tsallis.weight):
        terms["tsallis"] = Tsallis(*shape, config.tsallis)
    return Method(classifier, terms)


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
    committee = config.uses_committee
    balanced = committee and (config.class_shares == "even" or config.committee.balanced)
    store = LabelStore(len(target or ()), method.classifier.head.num_classes, balanced, CRITERIA * committee)
    callbacks = [Labelling(config, inputs or LabelerInputs()), *[Committee(config.committee)] * committee, Projection()]
    callbacks += [CentroidLabels()] * ("shot" in config.alignments)
    settings: dict[str, Any] = {"steps": config.steps, "batch_size": config.batch_size, "seed": config.seed}
    settings |= {"source_view": config.source_view, "pseudo_label_view": pseudo_label_view(config)}
    if target is not None:
        for term in method.terms.values():
            term.prepare(len(target))  # type: ignore[operator]
        method.to(next(method.parameters()).device)
        if config.source_free_epochs:
            settings["source_free_from"] = _source_free_from(config, method, len(target))
    return Training(method, source, labels, target, store, callbacks=callbacks, **settings | fields)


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
