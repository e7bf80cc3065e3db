"""How far a run's explanations can be trusted. No measure needs the labels of the images that are explained."""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tcpl_plugin.config.settings import build_config
from tcpl_plugin.data.domains import Data, Domain
from tcpl_plugin.data.views import batches
from tcpl_plugin.evaluation.explanations import PERTURBATIONS, SHOWN, Probe, share_nearer
from tcpl_plugin.nn.head import EvidenceHead, Examples
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.encoding import frozen_views, preprocessing_of, starting_backbone
from tcpl_plugin.training.passes import collect, pooled_features
from tcpl_plugin.utils.devices import without_tf32
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.sampling import UNSET, generator_for

logger = logging.getLogger(__name__)

SAMPLE = 128
SECOND_BACKBONE = "facebook/dinov2-small"
FEWEST_PEERS = 8
"""Of a class's labelled images that a cited one is compared with. In all there are about two for each sampled image."""
Citation = tuple[int, int, tuple[int, int]]
"""An image's row in the sample, its class, and the key of a picture that it cites."""

# What each figure says, and where it begins to be good. For nearness, less is better.
BARS = {
    "shown_share": ("the three pictures that are shown carry {:.0%} of the score", 0.95),
    "labelled_share": ("a person labelled {:.0%} of the pictures that are shown", 1),
    "nearness.own": ("by the run's backbone, {:.0%} of the class is nearer to the image than a cited picture", 0.05),
    "nearness.second": ("by the second backbone, {:.0%} of the class is nearer than a cited picture", 0.28),
    "swap.score_lost": ("random pictures of the same class would lower the score by {:.0%}", 0.05),
    "stability.worst.same_answer": ("{:.0%} of the answers stay under the worst small change", 0.85),
    "stability.worst.same_pictures": ("most of the pictures stay for {:.0%} of the images under the worst change", 0.7),
    "stability.worst.map_correlation": ("the maps correlate at {:.0%} with those under the worst change", 0.8),
    "deletion.hottest_costs_more": ("greying the hottest fifth costs more than elsewhere for {:.0%} of images", 0.7),
}


@torch.no_grad()
@without_tf32()
def audit(
    run: StoredRun,
    data: Path,
    sample: int = SAMPLE,
    source: Data | None = None,
    second_backbone: str | None = SECOND_BACKBONE,
) -> dict[str, Any]:
    """Measure a run's explanations of a random `sample` of `data`. A measure that does not apply is None.

    Args:
        run: One whose head keeps evidence.
        data: Images to explain.
        sample: How many of them to use.
        source: The run's source, if it has moved. Nearness needs it, and so does the swap of prototypes.
        second_backbone: A pretrained model that judges nearness too.
    """
    if sample < 1:
        raise TcplError("--sample must be 1 or more.")
    origins, images = run.head.origins(), run.read(data).in_content_order()  # which is a random order
    images = images.subset(range(min(sample, len(images))))
    labelled = _source(run, source)
    preprocessing = run.card.preprocessing
    views = run.views(images.paths, images.scale)
    generator = generator_for(0, "audit")
    swapped = _with_random_pictures(run, labelled)
    found, cited = defaultdict[str, list[Tensor]](list), []
    for rows in batches("auditing", views):
        pixels = preprocessing.centre(views.pixels[rows]).cpu()
        probe = Probe(run.classifier, preprocessing.normalise, pixels, generator)
        for name, values in probe.measures(swapped).items():
            found[name].append(values.float().cpu())
        for row, label, units in zip(rows.tolist(), probe.classes.tolist(), probe.units.tolist(), strict=True):
            cited += [(row, label, origins.key(label, unit)) for unit in units if unit != UNSET]
    figures: dict[str, Any] = {"sample": len(images), "different_pictures": len({key for *_, key in cited})}
    figures |= {"nearness.own": None, "nearness.second": None}
    if labelled is not None:
        for name, encode in _judges(run, second_backbone).items():
            figures[f"nearness.{name}"] = _nearness(run, images, cited, labelled, encode)
    figures |= {name: round(torch.cat(values).mean().item(), 6) for name, values in found.items()}
    for name in ("same_answer", "same_pictures", "map_correlation"):
        if f"stability.noise.{name}" in figures:
            figures[f"stability.worst.{name}"] = min(figures[f"stability.{change}.{name}"] for change in PERTURBATIONS)
    verdicts = {name: _verdict(name, figures[name]) for name in BARS if figures.get(name) is not None}
    return {"swap": None, "deletion": None} | _nested(figures) | {"verdicts": verdicts}


def _nearness(
    run: StoredRun, images: Domain, cited: list[Citation], source: Domain, encode: Callable[[Domain], Tensor]
) -> float | None:
    """The mean share of a class's source images that are nearer to an image than a source picture which it cites."""
    row_of: dict[object, int | None] = {
        name: row for row, path in enumerate(source.paths) for name in (source.digests[row], path)
    }
    rows = [(*at, row_of.get(run.store.digest(*key), row_of.get(run.store.original(*key)))) for *at, key in cited]
    rows = [row for row in rows if row[2] is not None]
    if not rows:
        return None
    image, label, picture = torch.tensor(rows).T
    labels = run.card.classes.labels(source)
    count = max(FEWEST_PEERS, 2 * len(images) // len(label.unique()))
    peers = {c: (labels == c).nonzero()[:count, 0] for c in label.unique().tolist()}
    needed = torch.cat([picture, *peers.values()]).unique()
    of_images = encode(images)
    of_source = encode(source.subset(needed.tolist()))
    shares = []
    for c, others in peers.items():
        pictures = (of_source[torch.searchsorted(needed, part)] for part in (picture[label == c], others))
        shares.append(share_nearer(of_images[image[label == c]], *pictures))
    return torch.cat(shares).mean().item()


def _source(run: StoredRun, moved_to: Data | None) -> Domain | None:
    try:
        return run.training_domain("source", moved_to)
    except TcplError as error:
        if moved_to is not None:
            raise
        logger.warning("Nearness is not measured. %s", error)
        return None


def _judges(run: StoredRun, second: str | None) -> dict[str, Callable[[Domain], Tensor]]:
    """Each backbone that judges nearness, as a function from images to their pooled features."""
    judges = {"own": lambda domain: pooled_features(*run.encoded(domain))}
    if second == run.card.backbone:
        logger.warning("%s is the run's own backbone. Name another with --second-backbone.", second)
    if second in (None, run.card.backbone):
        return judges
    try:
        config = build_config({"backbone": second})
        backbone = starting_backbone(config, run.device)
    except TcplError as error:
        if second != SECOND_BACKBONE:
            raise
        logger.warning("Nearness by a second backbone is not measured. %s", error)
        return judges
    cached = partial(frozen_views, config, backbone=backbone, preprocessing=preprocessing_of(config, backbone))
    return judges | {"second": lambda domain: pooled_features(run.classifier.on(nn.Identity()), cached(domain))}


def _with_random_pictures(run: StoredRun, source: Domain | None) -> EvidenceHead | None:
    """A copy of the head whose evidence comes from three random labelled images of each class."""
    head, in_use = copy.deepcopy(run.head), run.units_in_use()
    if head.origins().boxes is None:  # it keeps whole images, of which three are left
        lottery = torch.rand(in_use.shape, generator=generator_for(0, "swap")) + in_use
        head.remove((lottery.argsort(descending=True).argsort() >= SHOWN).to(run.device))
        return head
    if source is None:
        return None
    labels = run.card.classes.labels(source)
    rows = torch.cat([(labels == c).nonzero()[:SHOWN, 0] for c in range(len(in_use))])
    encoded = collect("encoding", *run.encoded(source.subset(rows.tolist())), lambda features: features)
    head.project(Examples.of(Features(*(part.to(run.device) for part in encoded)), labels[rows]))
    return head


def _verdict(name: str, figure: float) -> str:
    finding, bar = BARS[name]
    is_good, side = (figure < bar, "under") if name.startswith("nearness") else (figure >= bar, "at least")
    return f"{'Good' if is_good else 'Weak'}: {finding.format(figure)} (the bar is {side} {bar:.0%})."


def _nested(figures: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, figure in figures.items():
        *groups, last = name.split(".")
        branch = tree
        for group in groups:
            branch = branch.setdefault(group, {})
        branch[last] = figure
    return tree
