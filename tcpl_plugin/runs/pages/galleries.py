"""A run's evidence, class by class: its most cited examples, its prototypes, or its memory's best and worst images."""

from torch import Tensor

from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import open_image
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.data.views import Views
from tcpl_plugin.evaluation.neighbours import CONSISTENT_SHARE, nearest_images, own_class_share
from tcpl_plugin.report.run_report import Gallery, Strip, Tile
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.passes import collect
from tcpl_plugin.utils.features import Features

MOST_CITED_SHOWN = 8
MATCHES_SHOWN = 2
VALUES_SHOWN = 4


def build_gallery(explainer: Explainer, target: Domain, encoded: tuple[Classifier, Views], answers: Tensor) -> Gallery:
    """`answers` (T,) are the model's classes for the target."""
    if explainer.head.origins().boxes is not None:
        return _prototypes(explainer, target, encoded, answers)
    return _by_value(explainer) if explainer.head.learns_values else _most_cited(explainer, encoded)


def _units_in_use(explainer: Explainer) -> list[list[int]]:
    return [(row != UNSET).nonzero()[:, 0].tolist() for row in explainer.head.origins().images]


def _tile(explainer: Explainer, label: int, unit: int, caption: str = "") -> Tile:
    domain, origin, picture, labelled = explainer.citation(label, unit)
    whose = f"{domain} image" if labelled else "target image, a guess"
    return Tile(picture.file, f"{whose}; {caption}" if caption else whose, picture.region, origin)


def _most_cited(explainer: Explainer, encoded: tuple[Classifier, Views]) -> Gallery:
    head = explainer.head

    def cited(features: Features) -> list[Tensor]:
        winners = head.scores(head(features)).argmax(1)
        return [winners, head.evidence(features, winners).units]

    winners, units = collect("citing", *encoded, cited)

    def strip(label: int, in_use: list[int]) -> Strip:
        counts = units[(winners == label)[:, None] & (units != UNSET)].bincount(minlength=1)
        most = counts.argsort(descending=True, stable=True)[:MOST_CITED_SHOWN].tolist()
        tiles = [_tile(explainer, label, unit, f"cited {int(counts[unit]):,}×") for unit in most if counts[unit]]
        return Strip(f"The target's answers cite {int(counts.count_nonzero())} of its {len(in_use)} examples.", tiles)

    return Gallery(
        "The most cited pictures",
        "For each class, the labelled images that the most answers rest on.",
        {explainer.names[label]: [strip(label, in_use)] for label, in_use in enumerate(_units_in_use(explainer))},
    )


def _prototypes(explainer: Explainer, target: Domain, encoded: tuple[Classifier, Views], answers: Tensor) -> Gallery:
    nearest = nearest_images(*encoded)
    transferred = own_class_share(nearest, answers) > CONSISTENT_SHARE

    def match(place: tuple[int, int, int]) -> Tile:
        path, box = target.paths[int(nearest.images[place])], None if nearest.boxes is None else nearest.boxes[place]
        return Tile(path, "its match in the target", explainer.region(box, open_image(path, target.scale).size))

    def strip(label: int, unit: int) -> Strip:
        ranks = nearest.similarity[:MATCHES_SHOWN, label, unit].isfinite().nonzero()[:, 0].tolist()
        tiles = [_tile(explainer, label, unit), *(match((rank, label, unit)) for rank in ranks)]
        found = transferred[label, unit] or label not in answers
        return Strip(f"Prototype {unit}", tiles, "" if found else "did not transfer")

    return Gallery(
        "Concept gallery",
        "Each prototype's own patch, beside the patches most like it in the target.",
        {explainer.names[c]: [strip(c, unit) for unit in units] for c, units in enumerate(_units_in_use(explainer))},
    )


def _by_value(explainer: Explainer) -> Gallery:
    values = explainer.head.unit_weights().tolist()

    def strips(label: int, units: list[int]) -> list[Strip]:
        ranked = sorted(units, key=lambda unit: -values[label][unit])
        ends = {"Most useful": ranked[:VALUES_SHOWN], "Least useful": ranked[::-1][:VALUES_SHOWN]}
        return [
            Strip(title, [_tile(explainer, label, unit, f"value {values[label][unit]:.2f}") for unit in chosen])
            for title, chosen in ends.items()
        ]

    return Gallery(
        "The memory's images",
        "Each class's labelled images with the highest and the lowest learned value. A value starts at 1.",
        {explainer.names[label]: strips(label, units) for label, units in enumerate(_units_in_use(explainer))},
    )
