"""From a configuration to the data and the trainer that it describes."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tcpl_plugin.config import Config
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.sampling import hold_out
from tcpl_plugin.data.views import ImageViews, Views
from tcpl_plugin.engine.classifier import Classifier
from tcpl_plugin.engine.method import Method
from tcpl_plugin.engine.model_file import ModelCard
from tcpl_plugin.engine.passes import evaluating
from tcpl_plugin.engine.trainer import Trainer
from tcpl_plugin.engine.training import Training
from tcpl_plugin.errors import TcplError
from tcpl_plugin.heads import HEADS
from tcpl_plugin.losses.cross_entropy import SourceCrossEntropy
from tcpl_plugin.parts import alignment_terms, own_callbacks, self_training_terms
from tcpl_plugin.pseudo_labels.store import LabelStore
from tcpl_plugin.workflows.encoding import frozen_domains, starting_backbone
from tcpl_plugin.workflows.task import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    classifier: Classifier
    """Takes images. With a frozen backbone, the trainer's own classifier shares its head and takes cached maps."""
    card: ModelCard
    trainer: Trainer
    held_out: Tensor


def assemble(config: Config, task: Task, device: torch.device) -> Assembly:
    backbone = starting_backbone(config, device)
    resize = round(config.image_size / config.crop_fraction)
    preprocessing = Preprocessing(resize, config.image_size, backbone.mean, backbone.std)
    if _count_cells(backbone, config, device) == 1 and HEADS[config.head].needs_patches:
        logger.warning("'%s' gives one cell an image at this size, so every box is the whole image.", config.backbone)

    def views(*domains: tuple[Domain, bool]) -> list[Views]:
        if not config.freeze_backbone:
            how = config.augment, device, config.image_cache_gib
            return [ImageViews(domain.paths, preprocessing.scaled(domain.scale), *how) for domain, _ in domains]
        wanted = [(domain, config.committee.views * strong) for domain, strong in domains]
        cached = frozen_domains(config, wanted, backbone, preprocessing)
        return [features if head.needs_patches else features.pooled() for features in cached]

    class_count = len(task.classes.names)
    head = HEADS[config.head](backbone.out_features, class_count, config.section(config.head))
    terms = {"source": SourceCrossEntropy(head.features_dim, class_count), **alignment_terms(config, head)}
    classifier = Classifier(nn.Identity() if config.freeze_backbone else backbone, head)
    held_out = hold_out(task.labels, config.holdout)
    source, target = views((task.source, config.source_view == "strong"), (task.target, config.pseudo_labels))
    training = Training(
        Method(classifier, terms | self_training_terms(config, head)).to(device),
        source,
        task.labels,
        target,
        LabelStore(len(task.target), config.committee.balanced),
        config.steps,
        config.batch_size,
        config.seed,
        own_callbacks(config),
        (~held_out).nonzero()[:, 0],
        config.source_view,
    )
    is_pretrained = config.pretrained or config.weights is not None
    trainer = Trainer(training, config, config.optimizer.backbone_factor if is_pretrained else 1)
    card = ModelCard(
        classes=task.classes,
        preprocessing=preprocessing,
        scales=task.scales,
        backbone=config.backbone,
        blueprint=backbone.blueprint,
        pooled_output=backbone.pooled_output,
        head=config.head,
        head_options=head.options.model_dump(mode="json"),
    )
    return Assembly(Classifier(backbone, head), card, trainer, held_out)


def _count_cells(backbone: nn.Module, config: Config, device: torch.device) -> int:
    try:
        with evaluating(backbone):
            return backbone(torch.zeros(1, 3, config.image_size, config.image_size, device=device))[0, 0].numel()
    except (RuntimeError, AssertionError) as error:
        raise TcplError(
            f"'{config.backbone}' cannot take {config.image_size}-pixel images. Change --image-size. ({error})"
        ) from error
