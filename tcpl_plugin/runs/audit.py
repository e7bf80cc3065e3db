"""How far a run's explanations can be trusted, measured without part labels."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tcpl_plugin.data.domains import Data, Domain
from tcpl_plugin.data.sampling import UNSET, generator_for
from tcpl_plugin.data.scaling import Scale
from tcpl_plugin.data.views import batches
from tcpl_plugin.evaluation import faithfulness
from tcpl_plugin.evaluation.audit_verdicts import verdicts
from tcpl_plugin.evaluation.neighbours import CONSISTENT_SHARE, Neighbours, nearest_images, own_class_share
from tcpl_plugin.evaluation.predictions import predict
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils.devices import without_tf32
from tcpl_plugin.utils.errors import TcplError

SAMPLE = 128


def audit(run: StoredRun, data: Path, sample: int = SAMPLE, source: Data | None = None) -> dict[str, Any]:
    """Tests that change images use `sample` of them, and the others all. Shares are between 0 and 1."""
    in_use = run.units_in_use()
    if sample < 1:
        raise TcplError("--sample must be 1 or more.")
    domain = run.read(data).in_content_order()
    labels = run.card.classes.labels(domain)
    neighbours, answers = neighbours_and_predictions(run, domain)
    has_labels = bool((labels != UNSET).all())
    judged_by = labels if has_labels else answers
    testable = _testable(run, judged_by)
    consistent = own_class_share(neighbours, judged_by) > CONSISTENT_SHARE
    measures = {
        "images": len(domain),
        **_probe(run, domain.paths[:sample], domain.scale, in_use),
        "class_purity": _purity(run, source, in_use),
        "cross_domain_consistency": {
            "share": consistent[testable].float().mean().item(),
            "judged_by": "labels" if has_labels else "answers",
            "inconsistent": run.unit_names(testable & ~consistent),
        },
        "flagged": run.unit_names(flagged_units(run, neighbours, answers)),
    }
    return measures | {"verdicts": verdicts(measures)}


def neighbours_and_predictions(run: StoredRun, domain: Domain) -> tuple[Neighbours, Tensor]:
    classifier, views = run.encoded(domain)
    return nearest_images(classifier, views), torch.from_numpy(predict(classifier, views).classes)


def flagged_units(run: StoredRun, neighbours: Neighbours, answers: Tensor) -> Tensor:
    """Units whose nearest images the model itself puts in other classes. No label is used, so pruning may use it."""
    return _testable(run, answers) & (own_class_share(neighbours, answers) <= CONSISTENT_SHARE)


def _testable(run: StoredRun, labels: Tensor) -> Tensor:
    """Nothing can be said of the units of a class that the images lack."""
    in_use = run.units_in_use()
    return in_use & torch.isin(torch.arange(len(in_use)), labels)[:, None]


def _purity(run: StoredRun, moved_to: Data | None, in_use: Tensor) -> float | None:
    try:
        source = run.training_domain("source", moved_to)
    except TcplError:
        if moved_to is not None:
            raise
        return None
    return own_class_share(nearest_images(*run.encoded(source)), run.card.classes.labels(source))[in_use].mean().item()


@torch.no_grad()
@without_tf32()
def _probe(run: StoredRun, paths: list[Path], scale: Scale, in_use: Tensor) -> dict[str, Any]:
    preprocessing, views, generator = run.card.preprocessing, run.views(paths, scale), generator_for(0, "audit")
    parts: dict[tuple[str, ...], list[Tensor]] = defaultdict(list)
    for indices in batches("auditing", views):
        pixels = preprocessing.centre(views.pixels[indices]).cpu()
        probe = faithfulness.Probe(run.classifier, preprocessing.normalise, pixels, generator)
        found: dict[tuple[str, ...], Tensor] = dict(zip([("shown",), ("random",)], probe.deletion(), strict=True))
        found["terms",] = faithfulness.terms_for_most_of_the_score(probe.evidence)
        found["share",] = faithfulness.shown_share(probe.evidence, probe.score)
        found["labelled",] = probe.labelled()
        found["similarities",] = run.head.matches(probe.encoded).similarity
        for change in faithfulness.PERTURBATIONS:
            found |= {("stability", change, name): values for name, values in probe.stability(change).items()}
        if probe.evidence.boxes is not None:
            found["areas",] = faithfulness.box_area(probe.shown_boxes(probe.evidence))[probe.exists.cpu()]
            found["overlaps",] = probe.overlaps()
            found |= {("movement", name): values for name, values in probe.box_movement().items()}
        for key, values in found.items():
            parts[key].append(values.cpu())
    measured = {key: torch.cat(values).float() for key, values in parts.items()}

    def means(*prefix: str) -> dict[str, float]:
        return {key[-1]: values.mean().item() for key, values in measured.items() if key[:-1] == prefix}

    shown, random = measured["shown",].mean(0).tolist(), measured["random",].mean(0).tolist()
    seen = (preprocessing.size / preprocessing.resize) ** 2
    stability = {change: means("stability", change) for change in faithfulness.PERTURBATIONS}
    overlaps = measured.get(("overlaps",), torch.empty(0))
    return {
        "sample": len(paths),
        "shown_share": measured["share",].mean().item(),
        "labelled_share": measured["labelled",].mean().item(),
        "deletion": {"shown": shown, "random": random, "ratio": shown[-1] / random[-1] if random[-1] > 0 else None},
        "stability": stability,
        "evidence_stability": min(kept.get("same_place", kept["same_evidence"]) for kept in stability.values()),
        "box_movement": means("movement") or None,
        "median_box_area": seen * measured["areas",].median().item() if ("areas",) in measured else None,
        "overlap_of_boxes": overlaps.mean().item() if len(overlaps) else None,
        "evidence_for_90_percent": measured["terms",].median().item(),
        "redundancy": faithfulness.redundant_units(measured["similarities",], in_use)[in_use].float().mean().item(),
    }
