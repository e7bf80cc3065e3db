"""Hugging Face vision models, with the few attributes of a timm model that `Backbone` uses."""

import inspect
import logging
import math
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor, nn

from tcpl_plugin.backbones.checkpoint import Tensors
from tcpl_plugin.backbones.hub import NO_FOREIGN_CODE, pretrained_model, using_transformers
from tcpl_plugin.backbones.layout import as_maps, with_pooled
from tcpl_plugin.backbones.preprocessing import as_config, from_config, from_processor
from tcpl_plugin.backbones.probing import map_shape
from tcpl_plugin.backbones.request import Built, Request, matrices
from tcpl_plugin.backbones.timm_models import has_its_pooling
from tcpl_plugin.backbones.weights import load_weights
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.features import Features

logger = logging.getLogger(__name__)

_NEVER_READ = ("mask_token", "batches_tracked")


def build_hugging_face(request: Request) -> Built:
    checkpoint, name, pretrained = request.checkpoint, request.name, request.pretrained
    if checkpoint is not None and checkpoint.is_transformers_folder:
        checkpoint, name, pretrained = None, str(checkpoint.file.parent), True
    network = HuggingFaceNetwork(name, request.image_size, pretrained, request.blueprint)
    classifier, can_pool = None, True
    if checkpoint is not None:
        loaded = load_weights(checkpoint, name, network.model, rename=network.from_published)
        can_pool, rest = has_its_pooling(network.model, loaded.absent), loaded.rest
        if not checkpoint.run_card and request.class_count in map(len, matrices(rest).values()):
            classifier = _classifier(name, network, rest, request.class_count)
        if classifier is None:
            request.pass_over(rest)
    elif pretrained and network.outputs and request.accepts_classifier(network.outputs):
        classifier = _classifier(name, network, None, network.outputs)
    return Built(network, network.blueprint, can_pool, classifier)


@torch.random.fork_rng(devices=[])
def _classifier(name: str, network: "HuggingFaceNetwork", rest: Tensors | None, outputs: Any) -> nn.Module | None:
    """The model as published, or else the network's weights with the `rest` of their checkpoint, if those fit."""
    with using_transformers(name):
        from transformers import AutoModelForImageClassification

        config = _published_config(name)
        config.num_labels = outputs
        if rest is None:
            model, missing = pretrained_model(name, config, "AutoModelForImageClassification")
            if missing := {key for key in missing if not key.endswith(_NEVER_READ)}:
                logger.warning("The classifier of '%s' cannot be the baseline: it lacks '%s'.", name, min(missing))
                return None
        else:
            model = AutoModelForImageClassification.from_config(config, **NO_FOREIGN_CODE)
            state = network.model.state_dict(prefix=f"{model.base_model_prefix}.")
            state |= {key[key.index("classifier.") :]: tensor for key, tensor in rest.items() if "classifier." in key}
            if any(key not in state or state[key].shape != part.shape for key, part in model.state_dict().items()):
                return None
            model.load_state_dict(state, strict=False)
    return _Logits(model.float(), network.pretrained_cfg.get("bgr", False))


class _Logits(nn.Module):
    def __init__(self, model: nn.Module, is_bgr: bool) -> None:
        super().__init__()
        self.model, self._is_bgr = model, is_bgr
        self._arguments = {"interpolate_pos_encoding": True} if _can_interpolate(model) else {}

    def forward(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=images.flip(1) if self._is_bgr else images, **self._arguments).logits


def _can_interpolate(model: nn.Module) -> bool:
    return "interpolate_pos_encoding" in inspect.signature(model.forward).parameters


class HuggingFaceNetwork(nn.Module):
    """`blueprint` rebuilds it, with random weights, without a download. No model's own code is ever run.

    transformers renames a model's layers from one release to the next, and keeps only the names in its saved files.
    So a run stores the names of `published_state`, and `load_state_dict` takes those as well as the present ones.
    """

    def __init__(self, name: str, image_size: int | None, pretrained: bool, blueprint: dict[str, Any] | None) -> None:
        super().__init__()
        with using_transformers(name):
            from transformers import AutoConfig, AutoModel

            if blueprint is None:
                config, self.pretrained_cfg = _published_config(name), _input_config(name)
            else:
                config, self.pretrained_cfg = AutoConfig.for_model(**blueprint["config"]), blueprint["statistics"]
            is_classifier = any("ForImageClassification" in kind for kind in config.architectures or ())
            self.outputs: int = config.num_labels if is_classifier else 0
            if pretrained:
                model, missing = pretrained_model(name, config)
            else:
                model, missing = AutoModel.from_config(config, **NO_FOREIGN_CODE), set()
            self.blueprint = {"config": config.to_diff_dict(), "statistics": self.pretrained_cfg}
        self._name = name
        self.model = getattr(model, "vision_model", model).float()
        if getattr(getattr(self.model, "pooler", None), "dense", None) is not None:
            self.model.pooler = None  # a ViT's is unused here, and most checkpoints leave it random
        used = self.model.state_dict(prefix="" if self.model is model else "vision_model.")
        if missing := {key for key in missing & used.keys() if not key.endswith(_NEVER_READ)}:
            logger.warning(
                "'%s' lacks %d tensors, such as '%s'. They start at random.", name, len(missing), min(missing)
            )
        self._takes = set(inspect.signature(self.model.forward).parameters)
        self.num_features = map_shape(self, name, from_config(self.pretrained_cfg, image_size).size)[0]
        self.register_load_state_dict_pre_hook(_rename_before_loading)

    def published_state(self) -> Tensors:
        """The model's tensors, as `save_pretrained` names them."""
        if not hasattr(self.model, "save_pretrained"):  # one tower of a CLIP, before transformers 5
            return self.model.state_dict()
        with TemporaryDirectory() as folder, using_transformers(self._name, "free some space for temporary files"):
            self.model.save_pretrained(folder)
            files = sorted(Path(folder).glob("*.safetensors"))
            return {key: tensor for file in files for key, tensor in load(file.read_bytes()).items()}

    @torch.random.fork_rng(devices=[])
    def from_published(self, tensors: Tensors) -> Tensors:
        """The same tensors under the model's present names. Those that it has no place for keep theirs."""
        ours = self.model.state_dict().keys()
        if ours <= tensors.keys() or not hasattr(self.model, "from_pretrained"):
            return tensors
        with suppress(TcplError), using_transformers(self._name):  # the caller finds that they do not fit
            model, report = type(self.model).from_pretrained(
                None, config=self.model.config, state_dict=dict(tensors), output_loading_info=True
            )
            loaded = ours - set(report["missing_keys"])
            renamed = {key: part for key, part in model.state_dict().items() if key in loaded}
            return renamed | {key: tensors[key] for key in report["unexpected_keys"] if key in tensors}
        return tensors

    def forward(self, images: Tensor) -> Tensor:
        return self._outputs(images)[0]

    forward_features = forward

    def own_features(self, images: Tensor) -> Features:
        return with_pooled(*self._outputs(images))

    def _outputs(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        config, arguments = self.model.config, dict[str, Any]()
        patch = getattr(config, "patch_size", None)
        across = images.shape[-1] // (patch if isinstance(patch, int) else 1)
        if "interpolate_pos_encoding" in self._takes:
            arguments["interpolate_pos_encoding"] = True
        if "noise" in self._takes and getattr(config, "mask_ratio", None) == 0:  # which sorts an MAE's patches
            arguments["noise"] = torch.arange(across**2, device=images.device).expand(images.shape[0], -1)
        output = self.model(pixel_values=images.flip(1) if self.pretrained_cfg.get("bgr") else images, **arguments)
        tokens, pooled = output.last_hidden_state, output.get("pooler_output")
        if tokens.ndim != 3:
            return tokens, None
        # Class and register tokens come first. A Swin has neither, and fewer tokens than its patch size suggests.
        side = min(across, math.isqrt(tokens.shape[1]))
        if pooled is None and tokens.shape[1] > side * side:
            pooled = tokens[:, 0]
        return as_maps(tokens[:, -side * side :], self), pooled


def _rename_before_loading(network: HuggingFaceNetwork, state: Tensors, prefix: str, *_: Any) -> None:
    prefix += "model."
    tensors = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
    state.update({prefix + key: tensor for key, tensor in network.from_published(tensors).items()})


def portable_state(module: nn.Module) -> Tensors:
    """A module's `state_dict`, with names for its Hugging Face network that every release of transformers reads."""
    state = module.state_dict()
    for name, network in module.named_modules():
        if isinstance(network, HuggingFaceNetwork):
            prefix = f"{name}.model."
            state = {key: tensor for key, tensor in state.items() if not key.startswith(prefix)}
            state |= {prefix + key: tensor for key, tensor in network.published_state().items()}
    return state


def _published_config(name: str) -> Any:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type.startswith("timm"):
        raise TcplError(f"'{name}' is a timm model. Give --backbone timm's own name for it, or --weights its folder.")
    if hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0  # hiding patches is for pretraining
    return config


def _input_config(name: str) -> dict[str, Any]:
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    is_bgr = bool(getattr(processor, "do_flip_channel_order", False))
    return as_config(from_processor(processor, name)) | {"bgr": is_bgr}
