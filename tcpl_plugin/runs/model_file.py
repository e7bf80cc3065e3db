"""model.safetensors: the weights, with all that is needed to rebuild the model around them."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor, nn

from tcpl_plugin.backbones import Backbone, create_backbone
from tcpl_plugin.backbones.backbone import alike
from tcpl_plugin.backbones.hugging_face import portable_state
from tcpl_plugin.backbones.lora import merged
from tcpl_plugin.backbones.own import how_to_bring
from tcpl_plugin.nn.registry import HEADS
from tcpl_plugin.runs.folder import RUN_OUTPUT
from tcpl_plugin.runs.migrate import migrate
from tcpl_plugin.training.classifier import Classifier, Confidence, ModelCard
from tcpl_plugin.utils.errors import TcplError

METADATA_KEY = "tcpl"


def save_model(file: Path, classifier: Classifier, card: ModelCard) -> None:
    backbone = classifier.backbone
    if isinstance(backbone, Backbone) and backbone.is_own:
        card = card.model_copy(update={"sample": backbone.sample(card.preprocessing.size).tolist()})
    state = portable_state(classifier.on(merged(backbone)))
    # Copied, since safetensors refuses tied weights.
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()}
    with RUN_OUTPUT.writing(file) as partial:
        partial.write_bytes(save(tensors, {METADATA_KEY: card.model_dump_json()}))


def load_model(file: Path, device: torch.device, module: nn.Module | None = None) -> tuple[Classifier, ModelCard]:
    """`module` is for a run that was trained on a user's own backbone."""
    try:
        with safe_open(file, "pt") as stored:
            description = json.loads((stored.metadata() or {}).get(METADATA_KEY, "{}"))
        # Read, not mapped: Windows cannot replace a file while any tensor maps it.
        description = migrate("model", description | {"tensors": load(file.read_bytes())}, file)
        tensors = description.pop("tensors")
        card = ModelCard.model_validate(description)
        if card.head not in HEADS:
            raise TcplError(
                f"{file} has the head '{card.head}', which is not registered here. "
                "Import the code that registers it before opening the run."
            )
        size, blueprint = card.preprocessing.size, card.blueprint or {}  # never None, which would download
        backbone = create_backbone(
            card.backbone, size, pretrained=False, blueprint=blueprint, pooled_output=card.pooled_output, module=module
        )
        head_type = HEADS[card.head]
        if backbone.is_own:
            _check_own(backbone, tensors, card, file)
        head = head_type(backbone.out_features, len(card.classes.names), head_type.options_type(**card.head_options))
        parts = {name.partition(".")[2]: part for name, part in tensors.items() if name.startswith("confidence.")}
        classifier = Classifier(backbone, head, Confidence(**parts) if parts else None, card.unknown)
        classifier.load_state_dict(tensors)
    except TcplError:
        raise
    except (SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise TcplError(f"{file} is damaged. Restore it from a copy. ({str(error)[:200]})") from error
    backbone.placed(device)
    return classifier.to(device).eval().requires_grad_(False), card


def _check_own(backbone: Backbone, tensors: dict[str, Tensor], card: ModelCard, file: Path) -> None:
    stored = {name.removeprefix("backbone."): part for name, part in tensors.items() if name.startswith("backbone.")}
    ours, theirs = ({(name, part.shape) for name, part in state.items()} for state in (stored, backbone.state_dict()))
    if ours != theirs:
        fault = f"they differ in '{min(ours ^ theirs)[0].removeprefix('network.').removeprefix('module.')}'"
    else:
        backbone.load_state_dict(stored)
        if alike(backbone.sample(card.preprocessing.size), torch.tensor(card.sample)):
            return
        fault = "with the same weights, this one computes something else"
    raise TcplError(f"{file} was trained on another '{card.backbone}': {fault}. {how_to_bring(card.backbone)}")
