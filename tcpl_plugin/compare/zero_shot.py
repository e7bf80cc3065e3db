"""The baseline that trains nothing: each image gets the class whose name is nearest to it."""

import time
from typing import Any

import torch

from tcpl_plugin.backbones.text import reads_text
from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.views import batches
from tcpl_plugin.evaluation.accuracy import accuracies
from tcpl_plugin.training.encoding import frozen_views, preprocessing_of, starting_backbone, text_scorer
from tcpl_plugin.training.task import Task
from tcpl_plugin.utils.devices import choose_device
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.sampling import UNSET

ZERO_SHOT = "zero-shot"


def has_zero_shot(config: Config) -> bool:
    as_published = config.pooled_output and config.pretrained and config.weights is None
    return config.text and as_published and reads_text(config.backbone)


def zero_shot(config: Config, task: Task) -> dict[str, Any]:
    if (cosines := text_scorer(config, task.classes.names)) is None:
        raise TcplError("It needs a SigLIP or a CLIP, with its own weights, its pooled output and --text on.")
    backbone = starting_backbone(config, choose_device(config.device))
    domain, labels = task.test or (task.target, task.target_labels)
    views = frozen_views(config, domain, backbone, preprocessing_of(config, backbone))
    started, pooled = time.monotonic(), views.pooled()
    predictions = torch.cat([cosines(pooled.clean(rows).pooled).argmax(1) for rows in batches("naming", pooled)]).cpu()
    known, names = labels != UNSET, task.classes.true_names
    scores = accuracies(labels[known].numpy(), predictions[known].numpy(), names) if known.any() else {}
    return scores | {"steps": 0, "seconds": time.monotonic() - started}
