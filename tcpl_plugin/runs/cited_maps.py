"""Maps on the cited pictures, made from a run's own copies of them."""

from functools import lru_cache

import torch
from torch import Tensor

from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.data.scaling import NO_SCALE
from tcpl_plugin.heads.evidence import SOURCE, Evidence
from tcpl_plugin.heads.examples import ExampleHead
from tcpl_plugin.runs.evidence_store import EvidenceStore
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.utils.features import Features

PICTURES_REMEMBERED = 512


class CitedMaps:
    """A run keeps no feature maps, so each cited copy is encoded again. `classifier` must be one that takes images."""

    def __init__(self, classifier: Classifier, preprocessing: Preprocessing, store: EvidenceStore) -> None:
        self._head, prepare = classifier.head, preprocessing.scaled(NO_SCALE)  # the copies have 8 bits

        @lru_cache(PICTURES_REMEMBERED)
        def encoded(image: int, device: torch.device) -> Features:
            return classifier.encode(prepare(store.picture(SOURCE, image))[None].to(device))

        self._encoded = encoded

    @torch.no_grad()
    def __call__(self, encoded: Features, classes: Tensor, evidence: Evidence) -> Tensor | None:
        """(B, K, H, W), each adding up to its term. None for a head that draws no map on its pictures."""
        if not isinstance(head := self._head, ExampleHead):
            return None
        maps = torch.zeros_like(evidence.maps)  # type: ignore[arg-type]
        for row, term in (evidence.units != UNSET).nonzero().tolist():
            cited = self._encoded(int(head.images[classes[row], evidence.units[row, term]]), maps.device)
            numbers = evidence.similarity[row, term, None], evidence.weight[row, term, None]
            maps[row, term] = head.cited_maps(encoded.pooled[row, None], cited, *numbers)[0]
        return maps
