"""Adding a user's own losses, heads, labelers and backbones to those that settings can name."""

import re
from typing import Any

from torch import nn

from tcpl_plugin.backbones import BUILT_IN
from tcpl_plugin.backbones.own import BACKBONES, Builder
from tcpl_plugin.config.recipes import recipe_names
from tcpl_plugin.config.settings import Config
from tcpl_plugin.labelers.proposal import AUTO, LABELERS, Labeler
from tcpl_plugin.nn.head import Head
from tcpl_plugin.nn.losses import Loss
from tcpl_plugin.nn.registry import HEADS, LOSSES
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.options import Options, Registry

# What has a meaning wherever a part's name can stand: in a recipe, a method of `compare`, or a call of `train`.
RESERVED = {"none", "format", "extends", "default", "pl", "out", "recipe", "resume", "overwrite", "callbacks"}
RESERVED |= {"pseudo_label"}  # the one term of ours that is not named after a setting


def register_loss(name: str, cls: type[Loss]) -> None:
    """Let `--alignment` name a loss of your own. Each of its options becomes a flag and a recipe key.

    Args:
        name: Lower-case letters, digits and underscores. No other part, setting or recipe may have it.
        cls: A subclass of `Loss`.

    Example:
        tcpl_plugin.register_loss("entropy", Entropy)
        tcpl_plugin.train("photos", "sketches", out="run", alignment="entropy", entropy={"trade_off": 0.1})
    """
    _register(name, cls, Loss, LOSSES, HEADS)


def register_head(name: str, cls: type[Head]) -> None:
    """Let `--head` name a head of your own. It must be registered wherever its runs are opened, too.

    Args:
        name: Lower-case letters, digits and underscores. No other part, setting or recipe may have it.
        cls: A subclass of `Head`.

    Example:
        tcpl_plugin.register_head("plain", Plain)
        tcpl_plugin.train("photos", "sketches", out="run", head="plain")
    """
    _register(name, cls, Head, HEADS, LOSSES)


def register_labeler(name: str, function: Labeler) -> None:
    """Let `--labeler`, `PseudoLabeler` and `pseudo_label` name a labeler of your own.

    Args:
        name: Lower-case letters, digits, hyphens and underscores, 64 at most.
        function: Takes three CPU tensors: the source's pooled features (S, D), their labels (S,) and the target's
            pooled features (T, D). Returns labels (T,), with -1 for an image not to train on, or probabilities (T, C).

    Example:
        def nearest_neighbour(source_features, source_labels, target_features):
            return source_labels[torch.cdist(target_features, source_features).argmin(1)]

        tcpl_plugin.register_labeler("nearest", nearest_neighbour)
        tcpl_plugin.train("photos", "sketches", out="run", labeler="nearest")
    """
    if not callable(function):
        raise TcplError(f"Register as '{name}' a function of source features, source labels and target features.")
    if name == AUTO or not re.fullmatch(r"[a-z][a-z0-9_-]{0,63}", name):
        raise TcplError(f"'{name}' cannot name a labeler. Use lower-case letters, digits, hyphens and underscores.")
    LABELERS.add(name, function)


def register_backbone(name: str, build: Builder) -> None:
    """Let `--backbone` name a network of your own. It must be registered wherever its runs are opened, too.

    Args:
        name: Lower-case letters, digits, hyphens and underscores. No model of timm's may have it.
        build: Gives a module from images (B, 3, S, S) to maps (B, D, H, W). Its one argument says whether to load
            pretrained weights, and is False when a stored run is opened.

    Example:
        def trunk(pretrained):
            resnet = torchvision.models.resnet18(weights="DEFAULT" if pretrained else None)
            return torch.nn.Sequential(*list(resnet.children())[:-2])

        tcpl_plugin.register_backbone("trunk", trunk)
        tcpl_plugin.train("photos", "sketches", out="run", backbone="trunk")
    """
    import timm

    if isinstance(build, nn.Module) or not callable(build):
        raise TcplError(f"Register as '{name}' a function that takes `pretrained` and builds the module.")
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise TcplError(f"'{name}' cannot name a backbone. Use lower-case letters, digits, hyphens and underscores.")
    if name in BUILT_IN or timm.is_model(name):
        raise TcplError(f"The name '{name}' is taken. Register your backbone under another.")
    BACKBONES.add(name, build)


def _register(name: str, cls: Any, base: type, registry: Registry[Any], other: Registry[Any]) -> None:
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise TcplError(f"Register a subclass of tcpl_plugin.{base.__name__} as '{name}', not {cls!r}.")
    options: Any = getattr(cls, "options_type", None)
    is_options = isinstance(options, type) and issubclass(options, Options)
    if not is_options or any(field.is_required() for field in options.model_fields.values()):
        raise TcplError(f"{cls.__name__}.options_type must subclass tcpl_plugin.Options and give each field a default.")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise TcplError(f"'{name}' cannot name a part. Use lower-case letters, digits and underscores.")
    # A part is an attribute of the configuration, and a key of the method's ModuleDict.
    taken = {*RESERVED, *recipe_names(), *Config.model_fields, *dir(Config), *dir(nn.ModuleDict())}
    if name in taken or other.holds(name):
        raise TcplError(f"The name '{name}' is taken. Register your {base.__name__.lower()} under another.")
    registry.add(name, cls)
