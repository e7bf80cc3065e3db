"""Choosing the source images that matter most for the target, after the IDC paper."""

import logging
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.data.domains import Domain, read_domain
from tcpl_plugin.data.lists import list_text, table_text
from tcpl_plugin.data.views import PASS_BATCH
from tcpl_plugin.nn.memory import MemoryHead
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.encoding import starting_backbone
from tcpl_plugin.training.passes import collect, pooled_features
from tcpl_plugin.training.task import is_pruned
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.outputs import Output
from tcpl_plugin.utils.sampling import generator_for

logger = logging.getLogger(__name__)

MEASURES = ("random", "imagenet", "adapted", "idc")

STRATEGIES = ("top", "proportional", "mixed")
EVEN_SHARE = 0.9


def select(
    run: StoredRun,
    fraction: float,
    out: Path,
    *,
    measure: str | None = None,
    strategy: str = "mixed",
    source: list[Path] | None = None,
    target: Path | None = None,
    scores: Path | None = None,
) -> int:
    """Write the chosen images as a tllib list or a CSV file, the most important first, and return their count."""
    if not 0 < fraction <= 1:
        raise TcplError("--fraction is a share of the source: above 0 and at most 1, such as 0.1.")
    has_values = isinstance(run.classifier.head, MemoryHead)
    classes = run.card.classes
    if measure == "idc" and not has_values:
        raise TcplError("The idc measure needs a run with --head memory. Use --measure imagenet for this one.")
    if scores is not None and scores.resolve() == out.resolve():
        raise TcplError("--out and --scores name the same file. Give each its own.")
    domain = run.training_domain("source", source)
    other = run.training_domain("target", target)
    kept = ~is_pruned(domain, run.target_record.pruned)
    domain = domain.subset(kept.nonzero()[:, 0].tolist())
    output = Output("select", [*(source or []), target, *domain.paths, *other.paths, *run.inputs()])
    output.check_place(out)  # whose it is can wait: a list that comes out the same is not written again
    output.check(*filter(None, [scores]))
    labels = classes.labels(domain)
    if labels.min() < 0 or labels.max() >= len(classes.names):
        raise TcplError(f"Some images in {domain.origin} have none of the run's classes. Check --source.")
    importance = _importance(run, measure or ("idc" if has_values else "imagenet"), domain, labels, other)
    rows = most_important(importance, labels, max(1, round(fraction * len(domain))), strategy).tolist()
    names = [classes.names[label] for label in labels.tolist()]
    paths = [domain.paths[row] for row in rows]
    chosen = [names[row] for row in rows]
    lost = sorted(set(names) - set(chosen))
    if lost:
        logger.warning("No image of these classes was chosen:%s", bulleted(lost))
    is_table = out.suffix.lower() == ".csv"
    output.write_list(out, table_text(paths, chosen) if is_table else list_text(paths, map(classes.number, chosen)))
    if not is_table and read_domain(out).names != chosen:
        logger.warning("%s has only numbers, and its folders do not name the classes. Use a .csv --out for that.", out)
    if scores is not None:
        table = zip(map(str, domain.paths), names, importance.tolist(), strict=True)
        output.write_csv(scores, ["path", "label", "importance"], table)
    return len(rows)


def _importance(run: StoredRun, measure: str, source: Domain, labels: Tensor, target: Domain) -> Tensor:
    config, head = run.config(), run.classifier.head
    if measure == "random":
        return torch.rand(len(source), generator=generator_for(config.seed, "selection"))
    if measure == "imagenet":
        backbone = None if config.freeze_backbone else starting_backbone(config, run.device)
        return mean_similarity(*(pooled_features(*run.encoded(domain, backbone)) for domain in (source, target)))
    features, of_target = (
        collect("encoding", *run.encoded(domain), lambda x: [head.features(x)])[0] for domain in (source, target)
    )
    importance = mean_similarity(features, of_target)
    if measure == "idc" and isinstance(head, MemoryHead):
        for rows in torch.arange(len(source)).split(PASS_BATCH):
            importance[rows] *= head.source_values(features[rows].to(run.device), labels[rows].to(run.device)).cpu()
    return importance


def mean_similarity(source_features: Tensor, target_features: Tensor) -> Tensor:
    """Each source image's mean (cosine + 1) / 2 to all target images: one product with their mean unit feature."""
    centre = F.normalize(target_features, dim=1).mean(0)
    return (source_features @ centre / source_features.norm(dim=1).clamp(min=1e-12) + 1) / 2


def most_important(importance: Tensor, labels: Tensor, count: int, strategy: str) -> Tensor:
    """`count` rows, the most important first. Each class has a quota, and the best that are left fill the rest.

    The quotas are none for `top`, each class's share of the source for `proportional`, and for `mixed` 90% of
    `count` split evenly, with at least one each if that goes round.
    """
    sizes = labels.bincount()
    order = importance.argsort(descending=True, stable=True)
    even = sizes.clamp(max=max(int(EVEN_SHARE * count / len(sizes)), int(count >= len(sizes))))
    shares, remainders = sizes * count // len(labels), sizes * count % len(labels)
    shares[remainders.argsort(descending=True, stable=True)[: count - int(shares.sum())]] += 1
    chosen = torch.zeros(len(order), dtype=torch.bool)
    for label, quota in enumerate({"top": 0 * sizes, "proportional": shares, "mixed": even}[strategy].tolist()):
        chosen[(labels[order] == label).nonzero()[:quota]] = True
    chosen[(~chosen).nonzero()[: count - int(chosen.sum())]] = True
    return order[chosen]
