"""Writing a run from a classifier that someone else's loop has trained, and explaining its answers there."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn

from tcpl_plugin.backbones import Backbone, create_backbone
from tcpl_plugin.backbones.backbone import alike
from tcpl_plugin.backbones.own import how_to_bring, name_of
from tcpl_plugin.backbones.probing import noise_image
from tcpl_plugin.config.settings import build_config, flattened
from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.decoding import Item
from tcpl_plugin.data.domains import Domain, Images, read_domain
from tcpl_plugin.data.images import Preprocessing, open_image, thumbnail
from tcpl_plugin.data.lists import table_text
from tcpl_plugin.data.scaling import NO_SCALE
from tcpl_plugin.data.views import ImageViews
from tcpl_plugin.nn.classifiers import TimmFeatures
from tcpl_plugin.nn.head import with_evidence
from tcpl_plugin.report.explanation import Explanation
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.runs.finish import calibrated, finish
from tcpl_plugin.runs.folder import RUN_OUTPUT, RunFolder
from tcpl_plugin.runs.records import EvidenceStore
from tcpl_plugin.tllib.datasets import LoopDataset, is_float, model_input
from tcpl_plugin.tllib.loop_data import InputViews, LoopData, lazy_paths
from tcpl_plugin.tllib.transforms import as_picture
from tcpl_plugin.training.builder import Experiment
from tcpl_plugin.training.classifier import Classifier, ModelCard
from tcpl_plugin.training.passes import evaluating
from tcpl_plugin.training.task import Task
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.sampling import UNSET

if TYPE_CHECKING:
    from tcpl_plugin.tllib.attachment import Attachment

if TYPE_CHECKING:
    from tcpl_plugin.tllib.attachment import Attachment

logger = logging.getLogger(__name__)


def card_of(attachment: "Attachment", data: LoopData) -> ModelCard:
    config = attachment.config
    names = data.source_dataset.class_names(data.num_classes)
    return ModelCard(
        classes=Classes(names, {name: number for number, name in enumerate(names)}),
        preprocessing=data.picturing,
        backbone=config.backbone,
        head=config.head,
        head_options=attachment.method.classifier.head.options.model_dump(mode="json"),
        scales={"source": data.source.scale, "target": (data.target or data.source).scale},
    )


@torch.random.fork_rng(devices=[])  # building a backbone must not change what the loop draws next
def check_can_be_saved(attachment: "Attachment", backbone_name: str) -> None:
    """Raise now whatever would keep the run from being written after all the training."""
    _stored_backbone(attachment, backbone_name, _preprocessing(attachment.data).size)
    attachment.data.identity  # noqa: B018  # which reads each of the target's files


@torch.random.fork_rng(devices=[])
def save_run(
    attachment: "Attachment",
    data: LoopData,
    folder: RunFolder,
    backbone_name: str | None = None,
    of_the_script: dict[str, Any] | None = None,
    figures: dict[str, float] | None = None,
) -> dict[str, Any]:
    """Within `folder.writing`. A script gives the settings that it used, and its own figures."""
    preprocessing, training = _preprocessing(data), attachment.concluded(data)
    name, backbone = _stored_backbone(attachment, backbone_name, preprocessing.size)
    if backbone.is_own and not (backbone.blueprint or {}).get("timm"):
        logger.warning("The run holds the backbone's weights and not its code. %s", how_to_bring(name))
    of_the_backbone = {"backbone": name, "pooled_output": backbone.pooled_output}
    card = card_of(attachment, data).model_copy(update=of_the_backbone | {"blueprint": backbone.blueprint})
    task = _task(data, card.classes, folder)
    domains = {"source": task.source, "target": task.target}
    listed = {role: domain for role, domain in domains.items() if domain and not isinstance(domain.paths[0], Item)}
    used = _used_settings(attachment, card) | of_the_backbone | {role: one.origin for role, one in listed.items()}
    used |= {"image_size": preprocessing.size, "crop_fraction": preprocessing.size / preprocessing.side}
    config = build_config(used | (of_the_script or {}))
    card = card.model_copy(update={"precision": "fp32" if config.precision == "auto" else config.precision})
    classifier = Classifier(backbone.to(training.device), training.classifier.head)
    metrics = {
        "steps": None if attachment.batches is None else training.steps_done,
        "resumed_from_step": attachment.resumed_from,
        "seconds": attachment.seconds,
    }
    metrics["images_per_second"] = attachment.images_seen / (attachment.seconds or 1)
    with folder.replacing():
        for domain in listed.values():
            RUN_OUTPUT.write_list(domain.origin, table_text(domain.paths, domain.names))
        experiment = Experiment(config, task, classifier, card, training, adapted_by_a_loop=attachment.saw_target)
        return finish(experiment, folder, metrics | (figures or {}))


def _preprocessing(data: LoopData) -> Preprocessing:
    if data.preprocessing is None:
        raise TcplError(
            "A run holds no code: it resizes an image, crops its centre and normalises it. The steps of this "
            "validation transform do not say that. Give `save` a preprocessing=tcpl_plugin.Preprocessing(...), or "
            "keep the classifier's state_dict in place of a run."
        )
    return data.preprocessing


def _used_settings(attachment: "Attachment", card: ModelCard) -> dict[str, Any]:
    """Those of our parts. How the loop optimises and aligns is its own affair."""
    in_listings = ("path_column", "label_column", "data_root")  # which have their own columns, and whole paths
    used = {key: value for key, value in attachment.settings.items() if key not in (*in_listings, "steps")}
    used |= flattened({card.head: card.head_options})
    if attachment.batches is None:  # a plain loop calls the labeler without us
        del used["pseudo_labels"]
    if attachment.training.steps_done:
        used["steps"] = attachment.training.steps_done
    labeler = attachment.method.labeler
    if labeler is not None:
        used |= flattened({"committee": labeler.options.model_dump()}) | {"labeler": attachment.config.labeler}
    return used | {"trained_by.script": "your own loop", "trained_by.task": None}


def _task(data: LoopData, classes: Classes, folder: RunFolder) -> Task:
    """The target's labels are first read here, to score the run."""
    target_labels = torch.empty(0, dtype=torch.long)
    dataset = data.target_dataset
    if dataset is not None:
        target_labels = torch.tensor(dataset.scoring_labels(data.source_dataset, data.num_classes))[data.target_order]

    def named(role: str, domain: Domain | None, labels: torch.Tensor) -> Domain:
        names = [None if label == UNSET else classes.true_names[label] for label in labels.tolist()]
        return replace(domain or Domain(Path(), [], []), origin=folder.path / f"tcpl-{role}.csv", names=names)

    source = named("source", data.source, data.labels)
    target = named("target", data.target, target_labels)
    return Task(classes, source, target, data.labels, target_labels)


def _stored_backbone(attachment: "Attachment", name: str | None, size: int) -> tuple[str, Backbone]:
    """A twin that opens by its name and without tllib, or else the module as a user's own."""
    backbone, classifier = attachment.backbone, attachment.method.classifier
    network = backbone.network if isinstance(backbone, Backbone | TimmFeatures) else backbone
    with evaluating(classifier):
        expected = classifier.encode(noise_image(size).to(attachment.device)).pooled.cpu()
    name = _library_name(network, name)
    for blueprint in (None, {"unpooled": True}) if name else ():
        with suppress(TcplError, RuntimeError, AssertionError, AttributeError):
            twin = create_backbone(name, size, pretrained=False, blueprint=blueprint)
            getattr(twin.network, "module", twin.network).load_state_dict(network.state_dict(), strict=False)
            if _pools_alike(twin, expected, size):
                return name, twin
    name = name_of(network)
    own = create_backbone(name, size)
    if not _pools_alike(own, expected, size):
        raise TcplError(
            "A run pools by the mean or by the network's own class token, and cannot hold this pool_layer. "
            "Keep the state_dict in place of a run."
        )
    return name, own


def _pools_alike(backbone: Backbone, expected: torch.Tensor, size: int) -> bool:
    """Set the backbone to whichever of its two poolings gives the `expected` vector (1, D), if one does."""
    mean, own = backbone.sample(size).split(1)
    backbone.pooled_output = not alike(mean, expected)
    return alike(own if backbone.pooled_output else mean, expected)


def _library_name(network: nn.Module, given: str | None) -> str:
    if isinstance(network, torchvision.models.ResNet):  # as tllib's are; timm has them under the same keys
        blocks = [*network.layer1, *network.layer2, *network.layer3, *network.layer4]
        depth = 2 + len(blocks) * (3 if hasattr(blocks[0], "conv3") else 2)
        return f"{given or f'resnet{depth}'}.tv_in1k"
    published = getattr(network, "pretrained_cfg", {})
    return ".".join(filter(None, map(published.get, ["architecture", "tag"]))) or given or ""


class _LiveEvidence(EvidenceStore):
    """The training images themselves, in place of a run's copies."""

    def __init__(self, domains: list[Domain | Any]) -> None:
        def shrunk(domain: int, image: int) -> Path:
            path = domains[domain].paths[image]
            return Item.of([thumbnail(path, domains[domain].scale)], 0, path)

        self.picture = cache(shrunk)  # type: ignore[method-assign]

    def original(self, domain: int, image: int) -> Path:
        return Path(self.picture(domain, image))


class LoopExplainer:
    """Where it is not known what the transform crops away, pictures and boxes are those of the model's inputs."""

    def __init__(self, attachment: "Attachment") -> None:
        with_evidence(attachment.method.classifier.head)
        data, self.augment, self.device = attachment.data, attachment.config.augment, attachment.device
        source, side = data.source_dataset, data.picturing.size
        if data.preprocessing is None and (source.val_transform is None or source.input(0).shape[1:] != (side, side)):
            raise TcplError("To explain, give `project` or `attach` a validation transform that makes a square.")
        training = attachment.concluded(data)
        self.data, self.classifier = data, training.classifier
        if training.target is not None:
            self.classifier = calibrated(self.classifier, data.picturing, attachment.config, training)[0]
        evidence = _LiveEvidence([data.source, data.target])
        self._explainer = Explainer(self.classifier, card_of(attachment, data), evidence)

    def explain(self, images: Images) -> list[Explanation]:
        data, source = self.data, self.data.source_dataset
        given = read_domain(images, known_scales=[(data.target or data.source).scale])
        if data.preprocessing is not None:
            views = ImageViews(given.paths, data.preprocessing.scaled(given.scale), self.augment, self.device, 0)
            return self._explainer.explain(given, (self.classifier, views))

        def read(index: int) -> torch.Tensor:
            return model_input(source.val_transform, _as_item_of(source, open_image(given.paths[index], given.scale)))

        paths = lazy_paths(lambda index: as_picture(read(index), data.picturing), given.paths)
        inputs = InputViews(read, range(len(paths)), data.picturing, self.augment, self.device)
        return self._explainer.explain(replace(given, paths=paths, scale=NO_SCALE), (self.classifier, inputs))


def _as_item_of(dataset: LoopDataset, picture: Image.Image) -> Any:
    """An RGB picture as the kind of image that the dataset gives its transform."""
    example = dataset.examples[0]
    if isinstance(example, Image.Image) or dataset.gives_inputs:
        return picture
    pixels = np.array(picture.convert("L") if example.ndim == 2 else picture)
    pixels = (pixels / 255).astype(np.float32) if is_float(example) else pixels
    return torch.from_numpy(pixels).movedim(-1, 0 if pixels.ndim == 3 else -1) if torch.is_tensor(example) else pixels
