"""A run's evidence, class by class."""

import torch

from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import open_image
from tcpl_plugin.data.views import Views
from tcpl_plugin.nn.heads import MemoryHead
from tcpl_plugin.report.run_report import Gallery, Strip, Tile
from tcpl_plugin.report.wording import NO_GRID, head_in_words
from tcpl_plugin.runs.explain import Explainer, citations
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.utils.sampling import UNSET

MOST_CITED_SHOWN = 8
MATCHES_SHOWN = 2
LEAST_VALUED_SHOWN = 4


def build_gallery(explainer: Explainer, target: Domain, encoded: tuple[Classifier, Views]) -> Gallery:
    """For each class its most cited pictures, or each of its prototypes with its best matches in the target."""
    head, (winners, cited) = explainer.head, citations(*encoded, torch.arange(len(target)))
    # Every answer of a class cites all its prototypes, so counts would not rank them.
    has_prototypes = explainer.origins.boxes is not None

    def tile(label: int, unit: int, note: str = "") -> Tile:
        found = explainer.picture(label, unit)
        caption = f"{found.domain} image{'' if found.labelled else ', a guess'}{note}"
        return Tile(found.file, caption, found.region, found.origin)

    def with_matches(label: int, unit: int) -> Strip:
        chosen, tiles = (winners == label)[:, None] & (cited.units == unit), [tile(label, unit)]
        for row, term in chosen.nonzero()[cited.similarity[chosen].argsort(descending=True)[:MATCHES_SHOWN]].tolist():
            size = open_image(target.paths[row], target.scale).size
            region = explainer.region(cited.boxes[row, term], size)  # type: ignore[index]
            tiles.append(Tile(target.paths[row], "its match in the target", region))
        return Strip(f"Prototype {unit}", tiles)

    def strips(label: int) -> list[Strip]:
        in_use = (explainer.origins.images[label] != UNSET).nonzero()[:, 0].tolist()
        if has_prototypes:
            return [with_matches(label, unit) for unit in in_use]
        units, counts = cited.units[(winners == label)[:, None] & (cited.units != UNSET)].unique(return_counts=True)
        most = counts.argsort(descending=True, stable=True)[:MOST_CITED_SHOWN]
        tiles = [tile(label, int(units[row]), f"; cited {int(counts[row]):,}×") for row in most]
        found = [Strip(f"The target's answers cite {len(units)} of its {len(in_use)} pictures.", tiles)]
        if isinstance(head, MemoryHead):
            values = head.bank.values[label].tolist()
            least = sorted(in_use, key=values.__getitem__)[:LEAST_VALUED_SHOWN]
            found.append(Strip("The lowest values", [tile(label, u, f"; value {values[u]:.3f}") for u in least]))
        return found

    if not has_prototypes:
        contents = "Here are the pictures of each class that the target's answers cite most."
    else:
        contents = "Here is each prototype, beside its best matches among the target images that were given its class. "
        contents += "Boxes mark the patches." if explainer.has_grid else NO_GRID
    about = f"{head_in_words(explainer.card.head)} {contents}"
    return Gallery(about, {name: strips(label) for label, name in enumerate(explainer.names)})
