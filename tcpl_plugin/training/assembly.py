"""Setting a task up for our own trainer: the backbone, the views of each domain, and the baseline."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.backbones import Backbone
from tcpl_plugin.backbones.lora import add_adapters
from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.views import ImageViews, JoinedViews, Views
from tcpl_plugin.nn.head import EvidenceHead, Head
from tcpl_plugin.nn.registry import HEADS
from tcpl_plugin.training.builder import Experiment, build_labeler, build_method, build_training, pseudo_label_view
from tcpl_plugin.training.classifier import Classifier, ModelCard
from tcpl_plugin.training.encoding import (
    backbone_precision,
    frozen_domains,
    preprocessing_of,
    starting_backbone,
    text_scorer,
)
from tcpl_plugin.training.labelling import LabelerInputs, labelling_of
from tcpl_plugin.training.own_model import OwnModel, own_model
from tcpl_plugin.training.passes import collect, evaluating, find_suspects, pooled_features
from tcpl_plugin.training.task import Task
from tcpl_plugin.training.training import Training
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.sampling import holdout_split

logger = logging.getLogger(__name__)

LABELS_WEIGH = 0.5
"""All the target's given labels together, as a share of the source."""


@dataclass(frozen=True)
class EarlierModel:
    """That of the run which --from names."""

    classifier: Classifier
    preprocessing: Preprocessing
    source_features: tuple[Tensor, Tensor] | None
    is_baseline: bool
    """Whether the new run is measured against this one, since the source-only model cannot be made again."""

    def logits(self, backbone: nn.Module, views: Views) -> Tensor:
        """(N, C), with the `backbone` that fits these views."""
        head = self.classifier.head
        (found,) = collect("predicting", Classifier(backbone, head), views, lambda x: [head.probabilities(head(x))])
        return found.clamp(min=1e-12).log()


def assemble(config: Config, task: Task, device: torch.device, earlier: EarlierModel | None = None) -> Experiment:
    """Load the backbone, encode the images if it is frozen, and build the training that starts from the seed."""
    backbone, preprocessing, own = _start(config, task, device, earlier)
    if config.tune == "lora":
        add_adapters(backbone, config.lora, config.backbone, preprocessing.size)
    text = text_scorer(config, task.classes.names)  # before encoding, as it may refuse --class-names
    head = _new_head(config, task, backbone, preprocessing.size)
    classifier = Classifier(nn.Identity() if config.freeze_backbone else backbone, head)

    has_own_baseline = own is not None or (earlier is not None and earlier.is_baseline)
    # The steps' features cannot tell a labeler of the user's labels, of the class names, or of another model.
    by_whole_target = config.freeze_backbone or task.labels_given or text or has_own_baseline or not task.has_source
    in_steps = config.uses_committee or (config.pseudo_labels and not by_whole_target)
    labeler = build_labeler(config, config.seed) if in_steps else None
    method = build_method(config, classifier, bool(task.labelled_domains), labeler, len(task.target)).to(device)
    if not task.labelled_domains and ("source" in method.needs or not method.needs or isinstance(head, EvidenceHead)):
        raise TcplError("That run keeps no labelled images, which these settings need. Give --source or --labels.")

    source, target, test = _views(config, task, backbone, preprocessing)
    drawn = [task.labels_given[key].drawn if key in task.labels_given else "" for key in task.target.digests]
    inputs = LabelerInputs(len(task.source), task.given, drawn, text, has_source=task.has_source)
    if earlier is not None:
        _warm_start(head, earlier.classifier.head)
        inputs.stored_source = None if task.has_source else earlier.source_features
    logits = []  # of a baseline that exists already, on the target and on any test images
    if own is not None:
        logits = [own.logits(domain) for domain in [task.target, *(task.test or ())[:1]]]
    elif earlier is not None and (earlier.is_baseline or not (task.has_source or inputs.stored_source)):
        logits = [earlier.logits(classifier.backbone, views) for views in (target, test) if views is not None]
    if logits:  # a class that only the user's labels have is less likely than any other
        inputs.own_logits = F.pad(logits[0], (0, head.num_classes - logits[0].shape[1]), value=logits[0].min().item())
    if config.freeze_backbone and not head.needs_patches:
        source, target = source.pooled(), target.pooled()

    training = build_training(config, method, source, task.labels, target, inputs)
    training.citable = task.citable
    training.labelled_target = task.labelled_target
    training.training_indices = _training_indices(held_out(config, task), training.citable[: len(task.labels)])
    if task.labelled_domains and not labelling_of(training).starts_untrained:
        training.suspects = find_suspects(training)  # now, since a backbone learns wrong labels too
    tested = None if test is None else (test, logits[1].argmax(1) if logits else _source_only_answers(training, test))
    card = ModelCard(
        classes=task.classes,
        preprocessing=preprocessing,
        scales=task.scales,
        labelled_target=list(task.labelled_target),
        backbone=config.backbone,
        blueprint=backbone.blueprint,
        pooled_output=backbone.pooled_output,
        precision=backbone_precision(config, device),
        head=config.head,
        head_options=head.options.model_dump(mode="json"),
    )
    return Experiment(config, task, Classifier(backbone, head), card, training, tested)


def held_out(config: Config, task: Task) -> Tensor:
    """Marks the source images that are in no batch."""
    return holdout_split(task.labels[: len(task.source)], config.holdout)


def _new_head(config: Config, task: Task, backbone: Backbone, size: int) -> Head:
    kind = HEADS[config.head]
    if _count_cells(backbone, config, size) == 1 and kind.needs_patches:
        logger.warning("'%s' gives one cell an image at this size, so every box is the whole image.", config.backbone)
    num_classes = len(task.classes.names)
    options = kind.sized_for(config.section(config.head), task.labels.bincount(minlength=num_classes))
    return kind(backbone.out_features, num_classes, options)


def _start(
    config: Config, task: Task, device: torch.device, earlier: EarlierModel | None
) -> tuple[Any, Preprocessing, OwnModel | None]:
    """The backbone, how images reach it, and any classifier that came with it. Whatever is built next is seeded."""
    if earlier is not None:
        torch.manual_seed(config.seed)
        backbone: Any = earlier.classifier.backbone.requires_grad_().train()
        return backbone, preprocessing_of(config, backbone, earlier.preprocessing), None
    names = task.classes.names[: int(task.labels[: len(task.source)].max()) + 1]  # --labels may have added more
    backbone = starting_backbone(config, device, len(names))
    preprocessing = preprocessing_of(config, backbone)
    of_the_source = replace(task.classes, names=names)
    return backbone, preprocessing, own_model(config, replace(task, classes=of_the_source), backbone, preprocessing)


def _views(
    config: Config, task: Task, backbone: Backbone, preprocessing: Preprocessing
) -> tuple[Views, Views, Views | None]:
    """Of the labelled images, the target and the test images. A frozen backbone's are its cached features."""
    strong_target = config.uses_committee or (config.pseudo_labels and pseudo_label_view(config) == "strong")
    wanted = [
        *((domain, config.source_view == "strong") for domain in task.labelled_domains),
        (task.target, strong_target),
    ]
    wanted += [(task.test[0], False)] if task.test else []
    views: list[Views]
    if config.freeze_backbone:
        counted = [(domain, config.committee.views * strong) for domain, strong in wanted]
        views = [*frozen_domains(config, counted, backbone, preprocessing)]
    else:
        how = config.augment, next(backbone.parameters()).device, config.image_cache_gib
        views = [ImageViews(domain.paths, preprocessing.scaled(domain.scale), *how) for domain, _ in wanted]
    test = views.pop() if task.test else None
    *labelled, target = views
    return labelled[0] if len(labelled) == 1 else JoinedViews(labelled), target, test


def _source_only_answers(training: Training, test: Views) -> Tensor | None:
    """Taken now, while the backbone is as it began. One that begins with random weights has no baseline yet."""
    labelling = labelling_of(training)
    if labelling.starts_untrained:
        return None
    return labelling.source_only(training)(pooled_features(training.classifier, test)).argmax(1)


def _warm_start(head: Head, earlier: Head) -> None:
    """Copy what the two heads share. A new class keeps its fresh weights, and the evidence is chosen anew."""
    if (type(head), head.features_dim) != (type(earlier), earlier.features_dim):
        return
    stored, learned = earlier.state_dict(), dict(head.named_parameters())
    for key, values in head.state_dict().items():
        if key in stored and (key in learned or "running_" in key) and values.ndim == stored[key].ndim:
            shared = tuple(map(slice, map(min, values.shape, stored[key].shape)))
            values[shared] = stored[key][shared]


def _training_indices(is_held_out: Tensor, citable: Tensor) -> Tensor:
    """The few labelled images of the target are repeated, or the source would drown them.

    A pruned image is not sampled, since a memory keeps what it is shown.
    """
    rows, size = citable.nonzero()[:, 0], len(is_held_out)
    source = (citable[:size] & ~is_held_out).nonzero()[:, 0]
    labelled = rows[rows >= size]
    repeats = max(1, round(LABELS_WEIGH * len(source) / max(1, len(labelled))))
    return torch.cat([source, labelled.repeat(repeats)])


def _count_cells(backbone: nn.Module, config: Config, size: int) -> int:
    try:
        with evaluating(backbone):
            return backbone(torch.zeros(1, 3, size, size, device=next(backbone.parameters()).device))[0, 0].numel()
    except (RuntimeError, AssertionError) as error:
        raise TcplError(
            f"'{config.backbone}' cannot take {size}-pixel images. Change --image-size. ({error})"
        ) from error
