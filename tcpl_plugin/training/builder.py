"""From a configuration to the data and the trainer that it describes."""

import logging
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.backbones.lora import add_adapters
from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.joined import JoinedViews
from tcpl_plugin.data.sampling import hold_out
from tcpl_plugin.data.views import ImageViews, Views
from tcpl_plugin.heads import HEADS
from tcpl_plugin.heads.evidence import EvidenceHead
from tcpl_plugin.losses import Loss
from tcpl_plugin.losses.cross_entropy import SourceCrossEntropy
from tcpl_plugin.runs.model_file import ModelCard
from tcpl_plugin.runs.parent import Parent
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.encoding import frozen_domains, starting_backbone, text_scorer
from tcpl_plugin.training.labelling import Knowledge, repeats
from tcpl_plugin.training.method import Method
from tcpl_plugin.training.parts import alignment_terms, label_store, own_callbacks, self_training_terms
from tcpl_plugin.training.passes import evaluating
from tcpl_plugin.training.task import Task
from tcpl_plugin.training.trainer import Trainer
from tcpl_plugin.training.training import Training
from tcpl_plugin.utils.errors import TcplError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    classifier: Classifier
    """Takes images. With a frozen backbone, the trainer's own classifier shares its head and takes cached maps."""
    card: ModelCard
    trainer: Trainer
    held_out: Tensor


def assemble(config: Config, task: Task, device: torch.device, parent: Parent | None = None) -> Assembly:
    backbone = starting_backbone(config, device) if parent is None else parent.backbone(config)
    if config.tune == "lora":
        add_adapters(backbone, config.lora, config.backbone, config.image_size)
    text = text_scorer(config, task.classes.names)  # before encoding, as it may refuse --class-names
    resize = round(config.image_size / config.crop_fraction)
    preprocessing = Preprocessing(resize, config.image_size, backbone.mean, backbone.std)
    if parent is not None:
        preprocessing = replace(parent.run.card.preprocessing, resize=resize, size=config.image_size)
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
    terms: dict[str, Loss] = {"source": SourceCrossEntropy(head.features_dim, class_count)} if task.taught else {}
    classifier = Classifier(nn.Identity() if config.freeze_backbone else backbone, head)
    method = Method(classifier, terms | alignment_terms(config, head) | self_training_terms(config, head)).to(device)
    if not task.taught and ("source" in method.needs or not method.needs or isinstance(head, EvidenceHead)):
        raise TcplError("That run keeps no labelled images, which these settings need. Give --source or --labels.")
    view = config.pseudo_label_view
    if view == "auto":
        view = "weak" if config.freeze_backbone and not config.uses_committee else "strong"
    strong_target = config.uses_committee or (config.pseudo_labels and view == "strong")
    strong_source = config.source_view == "strong"
    *taught, target = views(*((domain, strong_source) for domain in task.taught), (task.target, strong_target))
    knowledge = Knowledge(len(task.source), task.given, text)
    labelled_target = list(range(len(task.source), len(task.labels)))
    if parent is not None:
        parent.warm_start(head, config)
        if not task.has_source:
            knowledge, labelled_target = parent.informed(knowledge, task), parent.labelled_target() + labelled_target
    held_out = F.pad(hold_out(task.labels[: len(task.source)], config.holdout), (0, len(task.labelled or ())))
    training = Training(
        method,
        taught[0] if len(taught) == 1 else JoinedViews(taught),
        task.labels,
        target,
        label_store(config, len(task.target), class_count),
        config.steps,
        config.batch_size,
        config.seed,
        own_callbacks(config, knowledge),
        _training_indices(~held_out, len(task.source)),
        config.source_view,
        view,
    )
    trainer = Trainer(training, config, config.starts_trained)
    card = ModelCard(
        classes=task.classes,
        preprocessing=preprocessing,
        scales=task.scales,
        labelled_target=labelled_target,
        backbone=config.backbone,
        blueprint=backbone.blueprint,
        pooled_output=backbone.pooled_output,
        head=config.head,
        head_options=head.options.model_dump(mode="json"),
    )
    return Assembly(Classifier(backbone, head), card, trainer, held_out)


def _training_indices(used: Tensor, source_size: int) -> Tensor:
    """The few labelled images of the target are repeated, or the source would drown them."""
    source, labelled = used[:source_size].nonzero()[:, 0], torch.arange(source_size, len(used))
    return torch.cat([source, labelled.repeat(repeats(len(labelled), len(source)))])


def _count_cells(backbone: nn.Module, config: Config, device: torch.device) -> int:
    try:
        with evaluating(backbone):
            return backbone(torch.zeros(1, 3, config.image_size, config.image_size, device=device))[0, 0].numel()
    except (RuntimeError, AssertionError) as error:
        raise TcplError(
            f"'{config.backbone}' cannot take {config.image_size}-pixel images. Change --image-size. ({error})"
        ) from error
