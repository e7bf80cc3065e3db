"""Comparing images with texts, for backbones that were trained beside a text tower."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from safetensors.torch import load, save
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.backbones import hub
from tcpl_plugin.backbones.weights import Tensors
from tcpl_plugin.data.cache import RowStore
from tcpl_plugin.utils.errors import TcplError

logger = logging.getLogger(__name__)

TextScorer = Callable[[Tensor], Tensor]
"""From a backbone's own pooled vectors (N, D) to their cosines with each text (N, C), on the vectors' device."""

READ_TEXT = ("clip", "siglip")
TEXTS_AT_A_TIME = 32
WITHOUT_TEXT = "check its name, or add --text off to do without the names of the classes"


def reads_text(backbone: str) -> bool:
    if not hub.is_hugging_face(backbone):
        return False
    with hub.using_transformers(backbone, WITHOUT_TEXT):
        return hub.published_config(backbone).model_type in READ_TEXT


def read_class_names(backbone: str, texts: Sequence[str]) -> TextScorer | None:
    """None for a backbone without a text tower. The tower is loaded only for texts that the cache lacks."""
    if not reads_text(backbone):
        return None
    with hub.using_transformers(backbone, WITHOUT_TEXT):
        try:
            hub.fetched(backbone, "tokenizer_config.json")
        except OSError:
            logger.warning("'%s' comes without its tokenizer, so the names of the classes are not read.", backbone)
            return None
        weights = hub.fetched(backbone, *hub.WEIGHTS_FILES)
        store = RowStore([str(weights.resolve()), weights.stat().st_mtime_ns, list(texts)], ["texts"])
        stored = store.read("texts", ["all"]).get("all")
        if not stored:
            stored = save(_embedded(backbone, texts))
            with suppress(TcplError):  # the cache may be read-only
                store.write(["all"], {"texts": [stored]})
    return partial(_cosines, **load(stored))


def _cosines(pooled: Tensor, texts: Tensor, projection: Tensor | None = None) -> Tensor:
    images = pooled.float() if projection is None else F.linear(pooled.float(), projection.to(pooled.device))
    return F.linear(F.normalize(images, dim=1), texts.to(pooled.device))


@torch.no_grad()
@torch.random.fork_rng(devices=[])  # or a run's random numbers would depend on the cache
def _embedded(name: str, texts: Sequence[str]) -> Tensors:
    from transformers import AutoTokenizer

    config = hub.published_config(name)
    if config.model_type == "siglip":
        hub.require(name, "sentencepiece")
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    model, parts = hub.pretrained_model(name, config)[0].float(), []
    # SigLIP was trained on lower case, padded to the full length with no mask, and reads its last position.
    form = {"padding": "max_length", "max_length": config.text_config.max_position_embeddings, "truncation": True}
    for start in range(0, len(texts), TEXTS_AT_A_TIME):
        batch = [text.lower() for text in texts[start : start + TEXTS_AT_A_TIME]]
        output = model.get_text_features(tokenizer(batch, return_tensors="pt", **form).input_ids)
        parts.append(output.pooler_output)
    tensors = {"texts": F.normalize(torch.cat(parts), dim=1)}
    if hasattr(model, "visual_projection"):
        tensors["projection"] = model.visual_projection.weight.detach()
    return tensors
