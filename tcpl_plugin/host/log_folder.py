"""Making a script's log folder a run, from its `latest` checkpoint: `best` was chosen by the target's labels."""

import logging
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from tcpl_plugin import recipes
from tcpl_plugin.backbones import BUILT_IN, Backbone, create_backbone
from tcpl_plugin.config import build_config, flattened
from tcpl_plugin.data.augment import AugmentOptions
from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.lists import table_text
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.data.views import ImageViews
from tcpl_plugin.engine.classifier import Classifier
from tcpl_plugin.engine.model_file import ModelCard
from tcpl_plugin.engine.run_folder import RUN_OUTPUT, RunFolder
from tcpl_plugin.errors import TcplError, diverged
from tcpl_plugin.host.classifiers import DropInClassifier
from tcpl_plugin.host.folders import Folders, labels_of, parts_of, paths_of, scale_of
from tcpl_plugin.parts import label_store
from tcpl_plugin.workflows.task import Task
from tcpl_plugin.workflows.training.finish import Trained, finish

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScriptData:
    """What the script's `get_dataset` was given and gave."""

    source: Any
    target: Any
    val_transform: Any
    class_names: list[str]


def _listing(folder: RunFolder, role: str) -> Path:
    return folder.path / f"tcpl-{role}.csv"


def is_from_a_script(folder: RunFolder) -> bool:
    return _listing(folder, "source").exists() and not folder.checkpoint.exists()


def check_same_head(folder: RunFolder, head: str | None) -> None:
    if folder.model.is_file() and (trained := recipes.stored(folder.config).head) != head:
        raise TcplError(f"The checkpoints in {folder.path} were trained with --head {trained}. Give the same options.")


def write_run(
    folder: RunFolder,
    classifier: DropInClassifier,
    data: ScriptData,
    arguments: Namespace,
    settings: dict[str, Any],
    seconds: float,
) -> None:
    attachment = classifier._attachment
    if attachment is None or (training := attachment.training) is None:
        raise TcplError("The script took no training step with our classifier, so there is no run to write.")
    classifier.eval().load_state_dict(torch.load(folder.path / "checkpoints" / "latest.pth", weights_only=True))
    if not all(parameter.isfinite().all() for parameter in classifier.parameters()):
        raise diverged("The weights stopped being finite")
    preprocessing, head, task = attachment.preprocessing, classifier.head, _task(data, folder)
    folder.clear()
    if (rebuilt := _as_timm_backbone(classifier.backbone, arguments.arch, preprocessing.size)) is None:
        logger.warning("timm has no twin of '%s', so %s will not work as a RUN.", arguments.arch, folder.path)
        return
    name, backbone = rebuilt
    head_options = head.options.model_dump(mode="json")
    config = build_config(
        # The listings have their own columns, and whole paths.
        {key: value for key, value in settings.items() if key not in ("path_column", "label_column", "data_root")}
        | flattened({classifier.head_name: head_options})
        | {"source": task.source.origin, "target": task.target.origin, "backbone": name}
        | {"pretrained": not arguments.scratch, "steps": training.steps_done, "seed": arguments.seed or 0}
        | {"image_size": preprocessing.size, "crop_fraction": preprocessing.size / preprocessing.resize}
    )
    recipes.save(config, folder.config)
    for domain in (task.source, task.target):
        RUN_OUTPUT.write_text(domain.origin, table_text(domain.paths, domain.names))
    folder.write_log(training.records)
    if training.target is None:
        scaled = preprocessing.scaled(task.target.scale)
        training.target = ImageViews(task.target.paths, scaled, AugmentOptions(), next(head.parameters()).device)
        training.store = label_store(config, len(task.target), head.num_classes)
    card = ModelCard(
        classes=task.classes,
        preprocessing=preprocessing,
        backbone=name,
        head=config.head,
        head_options=head_options,
        scales=task.scales,
    )
    metrics = {"steps": config.steps, "resumed_from_step": 0, "seconds": seconds}
    metrics["images_per_second"] = attachment.images_seen / seconds
    accuracy = finish(Trained(config, task, Classifier(backbone, head), card, training, adapts=True), folder, metrics)[
        "target_accuracy"
    ]
    print(f"tcpl: {folder.path} is now a run" + ("" if accuracy is None else f"; latest_acc1 = {accuracy:.1f}"))


def _task(data: ScriptData, folder: RunFolder) -> Task:
    """The script has ended, so the target's labels may now be read to score it."""
    paths, labels = paths_of(data.source), labels_of(data.source)
    # Some of tllib's lists of class names are not in the order of its labels; the images' own folders are.
    pairs = sorted({(label, path.parent.name) for path, label in zip(paths, labels, strict=True)})
    by_folder = len(pairs) == len(dict(pairs)) == len({name for _, name in pairs}) == len(data.class_names)
    ours = isinstance(parts_of(data.source)[0], Folders)
    names = [name for _, name in pairs] if by_folder and not ours else data.class_names
    target_labels = [label if 0 <= label < len(names) else UNSET for label in labels_of(data.target)]

    def domain(role: str, paths: list[Path], labels: list[int]) -> Domain:
        named = [None if n == UNSET else names[n] for n in labels]
        return Domain(_listing(folder, role), paths, named, scale=scale_of(getattr(data, role)))

    return Task(
        Classes(names, {name: number for number, name in enumerate(names)}),
        domain("source", paths, labels),
        domain("target", paths_of(data.target), target_labels),
        torch.tensor(labels),
        torch.tensor(target_labels),
    )


def _as_timm_backbone(backbone: nn.Module, name: str, size: int) -> tuple[str, Backbone] | None:
    """A run must open without tllib. Its ResNets are torchvision's, which timm has under the same keys; DTN we have."""
    if isinstance(backbone, Backbone):
        return name, backbone
    if type(backbone).__module__.startswith("tllib") and f"{name}.tv_in1k" in timm.list_pretrained(f"{name}*"):
        name = f"{name}.tv_in1k"
    if name not in BUILT_IN and not timm.is_model(name):
        return None
    twin = create_backbone(name, size, pretrained=False)
    return None if twin.network.load_state_dict(backbone.state_dict(), strict=False).missing_keys else (name, twin)
