"""Hugging Face vision models, with the few attributes of a timm model that `Backbone` uses."""

import inspect
import math
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor, nn

from tcpl_plugin.backbones.hub import NO_FOREIGN_CODE, pretrained_model, published_config, using_transformers
from tcpl_plugin.backbones.preprocessing import as_config, from_config, from_processor
from tcpl_plugin.backbones.probing import WrappedNetwork, map_shape
from tcpl_plugin.backbones.timm_models import Built, Request
from tcpl_plugin.backbones.weights import Loaded, Tensors, load_weights, widths
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.features import as_maps


def build_hugging_face(request: Request) -> Built:
    checkpoint, name, pretrained = request.checkpoint, request.name, request.pretrained
    if checkpoint is not None and checkpoint.is_transformers_folder:
        name, checkpoint, pretrained = str(checkpoint.file.parent), None, True
    network = HuggingFaceNetwork(name, request.image_size, pretrained, request.blueprint)
    loaded = load_weights(checkpoint, name, network.model, rename=network.from_published) if checkpoint else None
    last_layers = widths(loaded.rest) if loaded else network.last_layers if pretrained else {}
    fits = request.class_count in last_layers.values() and not (checkpoint and checkpoint.run_card)
    classifier = _classifier(name, network, loaded, request.class_count) if fits else None
    return Built(network, network.blueprint, not loaded or loaded.can_pool, classifier, last_layers)


@torch.random.fork_rng(devices=[])
def _classifier(name: str, network: "HuggingFaceNetwork", loaded: Loaded | None, outputs: Any) -> nn.Module | None:
    """The whole model as it is published, or as a checkpoint has it. None if any of it would be random."""
    with using_transformers(name):
        from transformers import AutoModelForImageClassification

        config = published_config(name)
        config.num_labels = outputs
        if loaded is None:
            model, missing = pretrained_model(name, config, "AutoModelForImageClassification")
        else:
            model = AutoModelForImageClassification.from_config(config, **NO_FOREIGN_CODE)
            missing = set() if loaded.fill(model, f"{model.base_model_prefix}.") else {"classifier"}
    return None if missing else _Logits(model.float(), network.pretrained_cfg.get("bgr", False))


class _Logits(nn.Module):
    def __init__(self, model: nn.Module, is_bgr: bool) -> None:
        super().__init__()
        self.model, self._is_bgr, self._arguments = model, is_bgr, _at_any_size(model)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=images.flip(1) if self._is_bgr else images, **self._arguments).logits


def _at_any_size(model: nn.Module) -> dict[str, Any]:
    return dict.fromkeys(inspect.signature(model.forward).parameters.keys() & {"interpolate_pos_encoding"}, True)


class HuggingFaceNetwork(WrappedNetwork):
    """`blueprint` rebuilds it, with random weights, without a download. No model's own code is ever run.

    transformers renames a model's layers from one release to the next, and keeps only the names in its saved files.
    So a run stores the names of `published_state`, and `load_state_dict` takes those as well as the present ones.
    """

    def __init__(self, name: str, image_size: int | None, pretrained: bool, blueprint: dict[str, Any] | None) -> None:
        super().__init__()
        with using_transformers(name):
            from transformers import AutoConfig, AutoImageProcessor, AutoModel

            if blueprint is None:
                config = published_config(name)
                processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
                is_bgr = bool(getattr(processor, "do_flip_channel_order", False))
                self.pretrained_cfg = as_config(from_processor(processor, name)) | {"bgr": is_bgr}
            else:
                config = AutoConfig.for_model(**blueprint["config"])
                self.pretrained_cfg = blueprint["statistics"]
            is_classifier = any("ForImageClassification" in kind for kind in config.architectures or ())
            self.last_layers: dict[str, int] = {"classifier": config.num_labels} if is_classifier else {}
            if pretrained:
                model, missing = pretrained_model(name, config)
            else:
                model, missing = AutoModel.from_config(config, **NO_FOREIGN_CODE), set()
            self.blueprint = {"config": config.to_diff_dict(), "statistics": self.pretrained_cfg}
        self._name = name
        self.model = getattr(model, "vision_model", model).float()
        if getattr(getattr(self.model, "pooler", None), "dense", None) is not None:
            self.model.pooler = None  # a ViT's is unused here, and most checkpoints leave it random
        missing = missing & self.model.state_dict(prefix="" if self.model is model else "vision_model.").keys()
        if missing:
            raise TcplError(f"The weights of '{name}' lack {len(missing)} of its layers, such as '{min(missing)}'.")
        self._arguments = _at_any_size(self.model)
        self._is_mae = hasattr(config, "mask_ratio") and "noise" in inspect.signature(self.model.forward).parameters
        self.num_features = map_shape(self, name, from_config(self.pretrained_cfg, image_size).size)[0]
        self.register_load_state_dict_pre_hook(_rename_before_loading)

    def published_state(self) -> Tensors:
        """The model's tensors, as `save_pretrained` names them."""
        if not hasattr(self.model, "save_pretrained"):  # one tower of a CLIP, in transformers 5.0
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

    def outputs(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        patch = getattr(self.model.config, "patch_size", None)
        arguments = dict(self._arguments)
        across = images.shape[-1] // (patch if isinstance(patch, int) else 1)
        if self._is_mae:  # which sorts its patches by this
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
