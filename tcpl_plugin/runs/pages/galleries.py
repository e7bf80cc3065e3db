"""What a head has learned, class by class: its prototypes among both domains, or its best and worst source images."""

import torch

from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.evaluation.neighbours import CONSISTENT_SHARE, Neighbours, nearest_images, own_class_share
from tcpl_plugin.evaluation.predictions import Predictions
from tcpl_plugin.heads.evidence import DOMAINS, SOURCE, TARGET
from tcpl_plugin.report.run_report import Gallery, Strip
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.training.task import Task
from tcpl_plugin.training.training import Training

NEIGHBOURS_SHOWN = 2
IMAGES_SHOWN = 5


def build_gallery(
    task: Task, training: Training, explainer: Explainer, predictions: Predictions, in_target: Neighbours
) -> Gallery:
    if explainer.head.origins().boxes is None:
        return _images_by_value(explainer)
    return _concepts(task, training, explainer, predictions, in_target)


def _units_in_use(explainer: Explainer) -> list[list[int]]:
    return [(row != UNSET).nonzero()[:, 0].tolist() for row in explainer.head.origins().images]


def _concepts(
    task: Task, training: Training, explainer: Explainer, predictions: Predictions, in_target: Neighbours
) -> Gallery:
    paths = [[path for path, _ in side] for side in task.pictures]
    nearest = {TARGET: in_target}
    if len(training.source):
        nearest = {SOURCE: nearest_images(training.classifier, training.source)} | nearest
    illustrations = {domain: explainer.illustrations(found, paths[domain]) for domain, found in nearest.items()}
    transferred = own_class_share(in_target, torch.from_numpy(predictions.classes)) > CONSISTENT_SHARE

    def strip(label: int, unit: int) -> Strip:
        name, (own_domain, _, own_picture, labelled) = explainer.names[label], explainer.unit_picture(label, unit)
        pictures = [(f"itself, {own_domain}" if labelled else "itself, a guess", own_picture)]
        for domain, matches in illustrations.items():
            pictures += [(DOMAINS[domain], picture) for picture in matches(name, unit)[:NEIGHBOURS_SHOWN]]
        found = transferred[label, unit] or label not in predictions.classes
        return Strip(f"Prototype {unit}", pictures, "" if found else "did not transfer")

    return Gallery(
        "Concept gallery",
        "Each prototype's own patch, beside the patches most like it in the source and in the target.",
        {explainer.names[c]: [strip(c, unit) for unit in units] for c, units in enumerate(_units_in_use(explainer))},
    )


def _images_by_value(explainer: Explainer) -> Gallery:
    values = explainer.head.unit_weights().tolist()

    def strips(label: int, units: list[int]) -> list[Strip]:
        ranked = sorted(units, key=lambda unit: -values[label][unit])
        ends = {"Most useful": ranked[:IMAGES_SHOWN], "Least useful": ranked[::-1][:IMAGES_SHOWN]}
        return [
            Strip(title, [(f"no. {u}: {values[label][u]:.2f}", explainer.unit_picture(label, u)[2]) for u in chosen])
            for title, chosen in ends.items()
        ]

    return Gallery(
        "The memory's source images",
        "Each class's source images with the highest and the lowest learned value. A value starts at 1.",
        {explainer.names[label]: strips(label, units) for label, units in enumerate(_units_in_use(explainer))},
    )
