"""Writing a run from a classifier that someone else's loop has trained."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import nn

from tcpl_plugin.backbones import Backbone, create_backbone
from tcpl_plugin.backbones.backbone import alike
from tcpl_plugin.backbones.own import how_to_bring, name_of
from tcpl_plugin.backbones.probing import noise_image
from tcpl_plugin.config.settings import build_config, flattened
from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.items import Item
from tcpl_plugin.data.lists import table_text
from tcpl_plugin.runs.finish import Trained, finish
from tcpl_plugin.runs.folder import RUN_OUTPUT, RunFolder
from tcpl_plugin.runs.model_file import ModelCard
from tcpl_plugin.tllib.attachment import Attachment
from tcpl_plugin.tllib.loop_data import LoopData
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.passes import evaluating
from tcpl_plugin.training.task import Task
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.sampling import UNSET

logger = logging.getLogger(__name__)


def card_of(attachment: Attachment, data: LoopData) -> ModelCard:
    config, names = attachment.config, data.source_dataset.class_names(data.num_classes)
    return ModelCard(
        classes=Classes(names, {name: number for number, name in enumerate(names)}),
        preprocessing=data.picturing,
        backbone=config.backbone,
        head=config.head,
        head_options=attachment.method.classifier.head.options.model_dump(mode="json"),
        scales={"source": data.source.scale, "target": (data.target or data.source).scale},
    )


@torch.random.fork_rng(devices=[])  # building a backbone must not change what the loop draws next
def save_run(
    attachment: Attachment, data: LoopData, folder: RunFolder, backbone_name: str | None = None
) -> dict[str, Any]:
    """Nothing in the folder is replaced until it is clear that there is a run to write."""
    if (preprocessing := data.preprocessing) is None:
        raise TcplError(
            "A run holds no code: it resizes an RGB image, crops its centre and normalises it. The steps of this "
            "validation transform do not say that. Give `save` a preprocessing=tcpl_plugin.Preprocessing(...), or "
            "keep the classifier's state_dict in place of a run."
        )
    training = attachment.concluded(data)
    name, backbone = _stored_backbone(training.classifier, backbone_name, preprocessing.size)
    card = card_of(attachment, data).model_copy(update={"backbone": name, "blueprint": backbone.blueprint})
    task = _task(data, card.classes, folder)
    domains = {"source": task.source, "target": task.target}
    listed = {role: domain for role, domain in domains.items() if domain and not isinstance(domain.paths[0], Item)}
    config = build_config(
        flattened(attachment.config.model_dump(mode="json") | {card.head: card.head_options})
        | dict.fromkeys(["path_column", "label_column", "data_root"])  # the listings have their own, and whole paths
        | {role: domain.origin for role, domain in listed.items()}
        | {"backbone": name, "pooled_output": False, "steps": max(1, training.steps_done), "seed": training.seed}
        | {"image_size": preprocessing.size, "crop_fraction": preprocessing.size / preprocessing.side}
    )
    folder.clear()
    for domain in listed.values():
        RUN_OUTPUT.write_list(domain.origin, table_text(domain.paths, domain.names))
    classifier = Classifier(backbone.to(training.device), training.classifier.head)
    metrics = {"steps": training.steps_done, "resumed_from_step": 0, "seconds": attachment.seconds}
    metrics["images_per_second"] = attachment.images_seen / (attachment.seconds or 1)
    return finish(Trained(config, task, classifier, card, training, attachment.saw_target), folder, metrics)


def _task(data: LoopData, classes: Classes, folder: RunFolder) -> Task:
    """The target's labels are first read here, to score the run."""
    target_labels = torch.empty(0, dtype=torch.long)
    if (dataset := data.target_dataset) is not None:
        target_labels = torch.tensor(dataset.scoring_labels(data.source_dataset, data.num_classes))[data.target_order]

    def named(role: str, domain: Domain | None, labels: torch.Tensor) -> Domain:
        names = [None if label == UNSET else classes.true_names[label] for label in labels.tolist()]
        return replace(domain or Domain(Path(), [], []), origin=folder.path / f"tcpl-{role}.csv", names=names)

    source, target = named("source", data.source, data.labels), named("target", data.target, target_labels)
    return Task(classes, source, target, data.labels, target_labels)


def _stored_backbone(classifier: Classifier, name: str | None, size: int) -> tuple[str, Backbone]:
    """A twin that opens by its name and without tllib, or else the module as a user's own."""
    backbone: Any = next(classifier.backbone.children())
    network = backbone.network if isinstance(backbone, Backbone) else backbone
    with evaluating(classifier):
        expected = classifier.encode(noise_image(size).to(next(classifier.parameters()).device)).pooled.cpu()
    with suppress(TcplError, RuntimeError, AssertionError):
        if name := _library_name(network, name):
            twin = create_backbone(name, size, pretrained=False, pooled_output=False)
            twin.network.load_state_dict(network.state_dict(), strict=False)
            if alike(twin.sample(size)[:1], expected):
                return name, twin
    own = create_backbone(name := name_of(network), size, pooled_output=False)
    if not alike(own.sample(size)[:1], expected):
        raise TcplError("A run pools the maps by their mean, and cannot hold this pool_layer. Keep the state_dict.")
    if not (own.blueprint or {}).get("timm"):
        logger.warning("The run holds the backbone's weights and not its code. %s", how_to_bring(name))
    return name, own


def _library_name(network: nn.Module, given: str | None) -> str | None:
    if isinstance(network, torchvision.models.ResNet):  # as tllib's are; timm has them under the same keys
        blocks = [*network.layer1, *network.layer2, *network.layer3, *network.layer4]
        depth = 2 + len(blocks) * (3 if hasattr(blocks[0], "conv3") else 2)
        return f"{given or f'resnet{depth}'}.tv_in1k"
    published = getattr(network, "pretrained_cfg", {})
    return ".".join(filter(None, map(published.get, ["architecture", "tag"]))) or given
