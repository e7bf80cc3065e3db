"""A run's evidence, class by class: its most cited examples, its prototypes, or its memory's best and worst images."""

from torch import Tensor

from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import open_image
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.data.views import Views
from tcpl_plugin.heads.evidence import Evidence
from tcpl_plugin.report.run_report import Gallery, Strip, Tile
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.passes import collect
from tcpl_plugin.utils.features import Features

MOST_CITED_SHOWN = 8
MATCHES_SHOWN = 2
VALUES_SHOWN = 4


def build_gallery(explainer: Explainer, target: Domain, encoded: tuple[Classifier, Views]) -> Gallery:
    if explainer.head.learns_values:
        return _by_value(explainer)
    winners, cited = _cited_by_answers(explainer, encoded)
    if explainer.head.origins().boxes is None:
        return _most_cited(explainer, winners, cited)
    return _prototypes(explainer, winners, cited, target)


def _cited_by_answers(explainer: Explainer, encoded: tuple[Classifier, Views]) -> tuple[Tensor, Evidence]:
    """Each image's best class, and its evidence without the maps."""

    def measure(features: Features) -> list[Tensor]:
        winners = explainer.head.scores(explainer.head(features)).argmax(1)
        return [winners, *(part for part in explainer.head.evidence(features, winners)[:4] if part is not None)]

    winners, *parts = collect("citing", *encoded, measure)
    return winners, Evidence(*parts)


def _in_use(explainer: Explainer, label: int) -> list[int]:
    return (explainer.head.origins().images[label] != UNSET).nonzero()[:, 0].tolist()


def _tile(explainer: Explainer, label: int, unit: int, note: str = "") -> Tile:
    domain, origin, picture, labelled = explainer.citation(label, unit)
    return Tile(picture.file, f"{domain} image{'' if labelled else ', a guess'}{note}", picture.region, origin)


def _most_cited(explainer: Explainer, winners: Tensor, cited: Evidence) -> Gallery:
    def strip(label: int) -> Strip:
        counts = cited.units[(winners == label)[:, None] & (cited.units != UNSET)].bincount(minlength=1)
        most = counts.argsort(descending=True, stable=True)[:MOST_CITED_SHOWN].tolist()
        tiles = [_tile(explainer, label, unit, f"; cited {int(counts[unit]):,}×") for unit in most if counts[unit]]
        used, kept = int(counts.count_nonzero()), len(_in_use(explainer, label))
        return Strip(f"The target's answers cite {used} of its {kept} examples.", tiles)

    return Gallery(
        "The most cited pictures",
        "For each class, the labelled images that the most answers rest on.",
        {name: [strip(label)] for label, name in enumerate(explainer.names)},
    )


def _prototypes(explainer: Explainer, winners: Tensor, cited: Evidence, target: Domain) -> Gallery:
    def strip(label: int, unit: int) -> Strip:
        assert cited.boxes is not None
        chosen, tiles = (winners == label)[:, None] & (cited.units == unit), [_tile(explainer, label, unit)]
        for row, term in chosen.nonzero()[cited.similarity[chosen].argsort(descending=True)[:MATCHES_SHOWN]].tolist():
            region = explainer.region(cited.boxes[row, term], open_image(target.paths[row], target.scale).size)
            tiles.append(Tile(target.paths[row], "its match in the target", region))
        return Strip(f"Prototype {unit}", tiles)

    return Gallery(
        "Concept gallery",
        "Each prototype's own patch, beside its best matches in the target images that were given its class.",
        {name: [strip(c, unit) for unit in _in_use(explainer, c)] for c, name in enumerate(explainer.names)},
    )


def _by_value(explainer: Explainer) -> Gallery:
    def strips(label: int) -> list[Strip]:
        values = explainer.head.unit_weights()[label].tolist()
        ranked = sorted(_in_use(explainer, label), key=lambda unit: -values[unit])
        return [
            Strip(title, [_tile(explainer, label, unit, f"; value {values[unit]:.2f}") for unit in end[:VALUES_SHOWN]])
            for title, end in [("Most useful", ranked), ("Least useful", ranked[::-1])]
        ]

    return Gallery(
        "The memory's images",
        "Each class's labelled images with the highest and the lowest learned value. A value starts at 1.",
        {name: strips(label) for label, name in enumerate(explainer.names)},
    )
