"""Choosing the source images that matter most for the target."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.domains import Data, Domain, read_domain
from tcpl_plugin.data.lists import list_text, table_text
from tcpl_plugin.data.sampling import generator_for
from tcpl_plugin.data.views import PASS_BATCH
from tcpl_plugin.evaluation.selection import STRATEGIES, mean_similarity
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.encoding import starting_backbone
from tcpl_plugin.training.passes import collect
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.outputs import Output

logger = logging.getLogger(__name__)

Measure = Callable[[StoredRun, Domain, Tensor, Domain], Tensor]


def _random(run: StoredRun, source: Domain, labels: Tensor, target: Domain) -> Tensor:
    return torch.rand(len(source), generator=generator_for(run.config().seed, "selection"))


def _features(
    run: StoredRun, domain: Domain, features: Callable[[Features], Tensor], backbone: nn.Module | None = None
) -> Tensor:
    return collect("encoding", *run.encoded(domain, backbone), lambda encoded: [features(encoded)])[0]


def _imagenet(run: StoredRun, source: Domain, labels: Tensor, target: Domain) -> Tensor:
    config = run.config()
    backbone = None if config.freeze_backbone else starting_backbone(config, run.device)
    return mean_similarity(*(_features(run, d, lambda encoded: encoded.pooled, backbone) for d in (source, target)))


def _adapted(run: StoredRun, source: Domain, labels: Tensor, target: Domain) -> Tensor:
    return mean_similarity(*(_features(run, domain, run.classifier.head.features) for domain in (source, target)))


def _idc(run: StoredRun, source: Domain, labels: Tensor, target: Domain) -> Tensor:
    head = run.head
    features, target_features = (_features(run, domain, head.features) for domain in (source, target))
    parts = zip(features.split(PASS_BATCH), labels.split(PASS_BATCH), strict=True)
    values = torch.cat([head.source_values(part.to(run.device), classes.to(run.device)) for part, classes in parts])
    return values.cpu() * mean_similarity(features, target_features)


MEASURES: dict[str, Measure] = {"random": _random, "imagenet": _imagenet, "adapted": _adapted, "idc": _idc}


def select(
    run: StoredRun,
    fraction: float,
    out: Path,
    *,
    measure: str | None = None,
    strategy: str = "mixed",
    source: Data | None = None,
    target: Path | None = None,
    scores: Path | None = None,
) -> int:
    """Write the chosen images as a tllib list or a CSV file, the most important first, and return their count."""
    if not 0 < fraction <= 1:
        raise TcplError("--fraction is a share of the source: above 0 and at most 1, such as 0.1.")
    learns_values = getattr(run.classifier.head, "learns_values", False)
    if measure == "idc" and not learns_values:
        raise TcplError("The idc measure needs a run with --head memory. Use --measure imagenet for this one.")
    domain, other, classes = (
        run.training_domain("source", source),
        run.training_domain("target", target),
        run.card.classes,
    )
    if scores is not None and scores.resolve() == out.resolve():
        raise TcplError("--out and --scores name the same file. Give each its own.")
    moved = [source] if isinstance(source, str | Path) else source or []
    inputs = [*map(Path, moved), target, *domain.paths, *other.paths, *run.inputs()]
    output = Output("select", inputs)
    output.check_place(out)  # whose it is can wait: a list that comes out the same is not written again
    output.check(*filter(None, [scores]))
    labels = classes.labels(domain)
    if labels.min() < 0 or labels.max() >= len(classes.names):
        raise TcplError(f"Some images in {domain.origin} have none of the run's classes. Check --source.")
    importance = MEASURES[measure or ("idc" if learns_values else "imagenet")](run, domain, labels, other)
    chosen = STRATEGIES[strategy](importance, labels, max(1, round(fraction * len(domain))))
    chosen = chosen[importance[chosen].argsort(descending=True, stable=True)]
    names = [classes.names[label] for label in labels.tolist()]
    if lost := sorted(set(names) - {names[index] for index in chosen}):
        logger.warning("No image of these classes was chosen:%s", bulleted(lost))
    _write_choice(output, out, [domain.paths[index] for index in chosen], [names[index] for index in chosen], classes)
    if scores is not None:
        output.write_csv(
            scores,
            ["path", "label", "importance"],
            zip(map(str, domain.paths), names, importance.tolist(), strict=True),
        )
    return len(chosen)


def _write_choice(output: Output, file: Path, paths: list[Path], names: list[str], classes: Classes) -> None:
    if file.suffix.lower() == ".csv":
        output.write_text(file, table_text(paths, names))
        return
    output.write_text(file, list_text(paths, map(classes.number, names)))
    if read_domain(file).names != names:
        logger.warning("%s has only numbers, and its folders do not name the classes. Use a .csv --out for that.", file)
