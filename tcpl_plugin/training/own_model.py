"""The classifier that a user brings, as the baseline of a run."""

import logging
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tcpl_plugin.backbones import Backbone
from tcpl_plugin.backbones.own import OwnNetwork
from tcpl_plugin.backbones.probing import noise_image
from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.training.encoding import frozen_views
from tcpl_plugin.training.passes import evaluating
from tcpl_plugin.training.task import Task
from tcpl_plugin.utils.errors import bulleted
from tcpl_plugin.utils.progress import announce

logger = logging.getLogger(__name__)

# The p-value below which the source shows that the outputs are in another order. A few odd images must not swap two.
REORDERING_LEVEL = 0.01


@dataclass(frozen=True)
class OwnModel:
    """A user's classifier as it came, whatever is trained afterwards."""

    config: Config
    encoder: Backbone
    """Its pooled vectors go through the feature cache."""
    last_layer: nn.Module
    """From those vectors to logits."""
    preprocessing: Preprocessing
    order: Tensor
    """(C,). The model's output for each class of the source."""

    @torch.no_grad()
    def logits(self, domain: Domain) -> Tensor:
        """The model's answers (N, C) on the CPU, with a column for each class of the source, in their order."""
        views = frozen_views(self.config, domain, self.encoder, self.preprocessing).pooled()
        return self.last_layer(views.clean(torch.arange(len(domain))).pooled.cpu())[:, self.order]


def own_model(config: Config, task: Task, backbone: Backbone, preprocessing: Preprocessing) -> OwnModel | None:
    """The classifier that came with `backbone`, once the source has shown which output stands for which class.

    Args:
        config: The run's settings.
        task: Only its source and the source's labels are read.
        backbone: From `starting_backbone` with the number of classes, before any training. It gives up its classifier.
        preprocessing: The run's, from `preprocessing_of`.

    Returns:
        None if no classifier came with it, or if that does not know the source's classes, which is then logged.
    """
    if backbone.own_classifier is None:
        return None
    model, backbone.own_classifier = backbone.own_classifier.model.eval(), None
    names, device = task.classes.names, next(backbone.parameters()).device
    shares_features = config.freeze_backbone and config.precision in ("auto", "fp32")
    last_layer = _last_layer(model, backbone, preprocessing.size) if shares_features else None
    if last_layer is None:
        backbone = _as_encoder(model, preprocessing.size).to(device)
        last_layer = nn.Identity()
    in_fp32 = config.model_copy(update={"precision": "fp32"})
    own = OwnModel(in_fp32, backbone, last_layer, preprocessing, torch.arange(len(names)))

    answers = own.logits(task.source).argmax(1)
    labels = task.labels[: len(task.source)]
    order = class_order(answers, labels, len(names))
    right = (answers == order[labels]).double()
    accuracy = float(torch.stack([right[labels == label].mean() for label in labels.unique()]).mean())
    # Halfway from chance to perfect. A classifier that was never trained stays below, even in its best order.
    if accuracy < (1 + 1 / len(names)) / 2:
        logger.warning(
            "Your classifier cannot be the baseline: on the source it has only %.0f%% of each class right on average, "
            "and no order of its outputs does much better. It was not trained on these classes, or it expects other "
            "input than %s. Only its backbone is used.",
            100 * accuracy,
            _in_words(preprocessing),
        )
        return None
    announce(
        f"Your classifier is the baseline. It has {100 * right.mean():.1f}% of the source right, "
        f"from {_in_words(preprocessing)}."
    )
    moved = [f"output {output} is '{names[at]}'" for at, output in enumerate(order.tolist()) if output != at]
    if moved:
        announce(f"The source shows that its classes are in another order:{bulleted(moved)}")
    return replace(own, order=order)


def class_order(answers: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """The output (C,) that stands for each class: the one at its own place, unless another order is clearly better.

    Args:
        answers: (N,). The output that is highest for each source image.
        labels: (N,). The class of each.
        class_count: C.
    """
    from scipy.optimize import linear_sum_assignment
    from scipy.stats import binomtest

    counts = torch.bincount(labels * class_count + answers, minlength=class_count**2).view(class_count, class_count)
    # The half image decides ties in favour of a class's own place.
    best = torch.from_numpy(linear_sum_assignment((counts + torch.eye(class_count) / 2).numpy(), maximize=True)[1])
    as_given, as_best = answers == labels, answers == best[labels]
    gained = int((as_best & ~as_given).sum())
    lost = int((as_given & ~as_best).sum())
    is_better = gained > 0 and binomtest(gained, gained + lost, alternative="greater").pvalue < REORDERING_LEVEL
    return best if is_better else torch.arange(class_count)


def _last_layer(model: nn.Module, backbone: Backbone, size: int) -> nn.Module | None:
    """The model's last linear layer, if on the backbone's pooled vector that gives the model's own logits."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    if not layers or layers[-1].in_features != backbone.out_features:
        return None
    image = noise_image(size)
    with evaluating(backbone):
        ours = layers[-1](backbone.encode(image.to(next(backbone.parameters()).device)).pooled.cpu())
        theirs = model(image)
    # A GPU rounds differently from a CPU, and any other layer in between changes far more.
    return layers[-1] if ours.shape == theirs.shape and (ours - theirs).norm() <= 1e-4 * theirs.norm() else None


def _as_encoder(model: nn.Module, size: int) -> Backbone:
    """A backbone whose pooled vector is the model's logits."""
    encoder = Backbone(OwnNetwork(nn.Sequential(model), "your classifier", size), image_size=size)
    encoder.blueprint = {"own": True}
    return encoder


def _in_words(preprocessing: Preprocessing) -> str:
    mean, std = (", ".join(f"{value:.3g}" for value in values) for values in (preprocessing.mean, preprocessing.std))
    resized = f"{preprocessing.resize} ({preprocessing.crop_mode}, {preprocessing.interpolation})"
    return f"{preprocessing.size} pixels cut from {resized}, with mean ({mean}) and deviation ({std})"
