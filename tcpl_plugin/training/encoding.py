"""The backbone that a run starts from, its cached features, and its reading of the classes' names."""

import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from tcpl_plugin.backbones import Backbone, create_backbone, fingerprint
from tcpl_plugin.backbones.text import TextScorer, read_class_names
from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.cache import RowStore
from tcpl_plugin.data.classes import class_texts
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.feature_cache import CachedViews, EncodedView, Encoder, fill
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.views import ImageViews
from tcpl_plugin.training.passes import evaluating
from tcpl_plugin.utils.devices import DTYPES, Precision, choose_precision, repeatable
from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.files import digest_of

logger = logging.getLogger(__name__)

TLLIB_SIZE, TLLIB_CROP_FRACTION = 224, 0.875


def starting_backbone(config: Config, device: torch.device, class_count: int | None = None) -> Backbone:
    """The backbone of the settings, with the user's classifier beside it if that has `class_count` outputs.

    It seeds torch, so that whatever is built next starts from the run's seed too.
    """
    torch.manual_seed(config.seed)
    backbone = create_backbone(
        config.backbone,
        _image_size(config),
        pretrained=config.pretrained,
        weights=config.weights,
        pooled_output=config.pooled_output,
        class_count=class_count,
    )
    return backbone.placed(device)


def preprocessing_of(config: Config, backbone: Backbone, stored: Preprocessing | None = None) -> Preprocessing:
    """How images reach this backbone: as its own library prepares them, unless the settings say otherwise.

    Args:
        config: Its `preprocessing`, `image_size` and `crop_fraction` are read.
        backbone: From `starting_backbone`.
        stored: The preprocessing of the run that the backbone comes from, which takes the place of the model's own.
    """
    own, is_tllib = stored or backbone.preprocessing, _is_tllib(config)
    if is_tllib and stored is None:
        size = config.image_size or TLLIB_SIZE
        own = Preprocessing(round(size / TLLIB_CROP_FRACTION), size, own.mean, own.std)
    size = config.image_size or own.size
    resize = size / config.crop_fraction if config.crop_fraction else size * own.resize / own.size
    return replace(own, size=size, resize=round(resize) if is_tllib else math.floor(resize + 1e-6))


def _is_tllib(config: Config) -> bool:
    return config.preprocessing == "tllib"


def _image_size(config: Config) -> int | None:
    return config.image_size or (TLLIB_SIZE if _is_tllib(config) else None)


def text_scorer(config: Config, class_names: Sequence[str]) -> TextScorer | None:
    """From pooled features to their cosines with the class names. None but for a CLIP or SigLIP as published."""
    if not config.text:
        return None
    texts = class_texts(class_names, config.class_names)
    is_paired = config.pooled_output and config.pretrained and config.weights is None
    scorer = read_class_names(config.backbone, texts) if is_paired else None
    if scorer is None and config.class_names is not None:
        logger.warning("--class-names is unused. It needs a SigLIP or a CLIP, with its own weights and pooled output.")
    return scorer


def frozen_views(
    config: Config, domain: Domain, backbone: Backbone, preprocessing: Preprocessing, strong_views: int = 0
) -> CachedViews:
    """A domain's features from the cache, which is first filled with any that it lacks."""
    return frozen_domains(config, [(domain, strong_views)], backbone, preprocessing)[0]


def frozen_domains(
    config: Config, domains: Sequence[tuple[Domain, int]], backbone: Backbone, preprocessing: Preprocessing
) -> list[CachedViews]:
    """Each domain with that many strong views. They share one check of the disk, and one forecast of the time."""
    encoder, views = _encoder(config, backbone.eval(), preprocessing.size), []
    for domain, strong_views in domains:
        images = ImageViews(domain.paths, preprocessing.scaled(domain.scale), config.augment, encoder.device, 0)
        views.append([EncodedView(images, domain.digests, encoder, member) for member in [None, *range(strong_views)]])
    fill([view for of_domain in views for view in of_domain])
    return list(map(CachedViews, views))


def backbone_precision(config: Config, device: torch.device) -> Precision:
    """What the backbone computes in while a run is trained. It is never "auto"."""
    if config.freeze_backbone:
        return _frozen_precision(config.precision, device)
    return choose_precision(config.precision, device)


def _frozen_precision(precision: Precision, device: torch.device) -> Precision:
    """A GPU that only encodes waits for the decoder, so it has little to gain from fewer bits."""
    if precision == "auto" and device.type != "cpu":
        return "fp32"
    return choose_precision(precision, device)


def _encoder(config: Config, backbone: Backbone, size: int) -> Encoder:
    device = next(backbone.parameters()).device
    dtype = DTYPES[_frozen_precision(config.precision, device)]
    with evaluating(backbone):
        shape = backbone(torch.zeros(1, 3, size, size, device=device)).shape[1:]
    return Encoder(backbone.own_features, _digest(backbone, size), shape, device, dtype, backbone.pooled_output)


def cached_encode(backbone: Any, size: int) -> Callable[[Tensor], Features]:
    """A frozen backbone's `encode`, for the few inputs that come again in each command but are no domain's images.

    The features are kept in fp32, so they are the same from the cache as without it.
    """
    store = RowStore(["inputs", _digest(backbone, size), backbone.pooled_output], ["features"])

    def computed(images: Tensor) -> bytes:
        with evaluating(backbone), repeatable():
            features = backbone.encode(images)._asdict()
        return save({name: part.to("cpu", copy=True).contiguous() for name, part in features.items()})

    def encode(images: Tensor) -> Features:
        digest = hashlib.sha256(images.cpu().contiguous().numpy().data).hexdigest()
        (stored,) = store.read_or_compute([f"{digest} {images.device.type}"], lambda _: [computed(images)])
        return Features(**{name: part.to(images.device) for name, part in load(stored).items()})

    return encode


def _digest(backbone: Backbone, size: int) -> str:
    """Of all that its features depend on."""
    digest = fingerprint(backbone)
    if backbone.is_own:  # whose code may change while its weights stay
        with repeatable():
            digest += digest_of(backbone.sample(size).tolist())
    return digest
