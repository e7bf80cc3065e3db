"""A new run without some of its evidence. No label has a say in what goes."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.inspection import file_digest
from tcpl_plugin.evaluation.predictions import predict, target_metrics
from tcpl_plugin.nn.head import evidence_images
from tcpl_plugin.runs.checking import check, keys_of
from tcpl_plugin.runs.explain import citations
from tcpl_plugin.runs.finish import write_run
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.runs.records import EvidenceStore, StoredLabels, TargetRecord, read_source_features
from tcpl_plugin.training.task import DIGEST_LENGTH
from tcpl_plugin.utils.errors import TcplError, bulleted, suggestion


def prune(
    run: StoredRun,
    out: Path,
    *,
    units: Sequence[str] = (),
    images: Sequence[Path] = (),
    fraction: float = 0,
    target: Path | None = None,
) -> dict[str, Any]:
    """Write the pruned run to `out`, and return what went and what that changed on the target.

    Args:
        run: It is left as it is on disk.
        out: The new run's folder.
        units: Examples, prototypes or slots, each as `class:number`.
        images: Training images, each by its path or the end of it. All evidence that comes from them goes.
        fraction: The share of each class's evidence, the least used on the target, that goes.
        target: The run's target, if it has moved.
    """
    if not (units or images or fraction):
        raise TcplError("Say what to remove, with --images, --units or --fraction.")
    if not 0 <= fraction < 1:
        raise TcplError("--fraction lies between 0 and 1, such as 0.5.")
    head = run.head
    in_use = run.units_in_use()
    metrics = run.folder.read_metrics()
    run.store.check(head)
    originals = {key: run.store.original(*key) for key in evidence_images(head)}
    suspects = metrics.get("suspect_labels") or []
    paths = _paths_named(images, [*originals.values(), *map(Path, suspects)], run)
    names, doomed = run.unit_names(in_use), torch.zeros_like(in_use)
    unknown = [f"'{name}'.{suggestion(name, names)}" for name in units if name not in names]
    if unknown:
        raise TcplError(f"The run has no such evidence. Name each piece as CLASS:NUMBER:{bulleted(unknown)}")
    pieces = zip(names, evidence_images(head), strict=True)
    doomed[in_use] = torch.tensor([name in units or originals[key] in paths for name, key in pieces])
    emptied = list(compress(run.card.classes.names, in_use.any(1) & ~(in_use & ~doomed).any(1)))
    if emptied:
        raise TcplError(f"Each class must keep some evidence, and these would have none:{bulleted(emptied)}")
    domain, folder = run.training_domain("target", target), RunFolder(out)
    with folder.writing(inputs=[*run.inputs(), domain.origin, *domain.paths]):
        answers_before, _, before = _measured(run, domain)
        if fraction:
            winners, cited = citations(*run.encoded(domain))
            places = winners[:, None], cited.units.clamp(min=0)
            use = torch.zeros(in_use.shape).index_put(places, cited.contributions, accumulate=True)
            use = use.masked_fill(doomed, -torch.inf).masked_fill(~in_use, torch.inf)
            doomed |= use.argsort(stable=True).argsort() < (fraction * in_use.sum(1, keepdim=True)).long()
        head.remove(doomed.to(run.device))
        gone = originals.keys() - set(evidence_images(head))
        answers, record, after = _measured(run, domain)
        change = {
            "removed": run.unit_names(doomed),
            "answers_changed": int((answers != answers_before).sum()),
            "accuracy_before": before["target_accuracy"],
            "accuracy_after": after["target_accuracy"],
        }
        # Only the target is at hand to measure again.
        metrics = {name: value for name, value in metrics.items() if not name.startswith("test_")} | after
        labelled = {Path(label.path) for label in run.labels.values()}
        metrics["images_held"] = len({originals[key] for key in originals.keys() - gone} | labelled)
        pruned = {*record.pruned, *map(str, paths | {originals[key] for key in gone})}
        pruned |= {digest[:DIGEST_LENGTH] for key in gone if (digest := run.store.digest(*key))}
        # The run has no digest of a suspect that it does not cite. With one, it stays out though the source moves.
        uncited = paths - set(originals.values())
        pruned |= {digest[:DIGEST_LENGTH] for digest in map(file_digest, uncited) if digest}
        if suspects:
            metrics["suspect_labels"] = [path for path in suspects if path not in pruned]
        metrics["pruned"] = {"from": str(run.folder.path), **change}
        record = replace(record, pruned=sorted(pruned))
        source = None if images else read_source_features(run.folder.source_features)  # they describe those images too
        config, log = run.config(), run.folder.read_log()
        fill = partial(EvidenceStore.copy_from, other=run.store, head=head)
        folder.clear()
        StoredLabels(folder).write(run.labels)
        write_run(folder, config, run.classifier, run.card, metrics, fill, log, record, source)
    return change


def _paths_named(images: Sequence[Path], known: Iterable[Path], run: StoredRun) -> set[Path]:
    """An image is named by where it lies, or by the end of the path that it had in training."""
    known, named = set(known), set[Path]()
    for image in images:
        found = known & {Path(os.path.abspath(image))}
        found = found or {path for path in known if path.parts[-len(image.parts) :] == image.parts}
        if len(found) != 1:
            fault = "is not among the run's evidence" if not found else "fits several images; give more of its path"
            raise TcplError(f"{image} {fault}. {run.folder.evidence / 'paths.json'} lists them.")
        named |= found
    return named


def _measured(run: StoredRun, domain: Domain) -> tuple[np.ndarray, TargetRecord, dict[str, Any]]:
    """The answers of the run's head as it stands, the record that holds them, and the metrics that depend on them."""
    predictions, classes = predict(*run.encoded(domain)), run.card.classes
    answers = predictions.classes
    names = classes.predicted_names if run.card.unknown else classes.names
    record = replace(run.target_record, answers=dict(zip(keys_of(domain), answers.tolist(), strict=True)))
    checked = check(record, run.card, domain, classes.labels(domain).numpy(), predictions)
    shares = np.bincount(answers, minlength=len(names)) / len(answers)
    of_the_answers = {
        "class_shares": dict(zip(names, shares.tolist(), strict=True)),
        "unknown_share": float((answers == len(classes.names)).mean()),
    }
    return answers, record, target_metrics(checked.scores) | checked.verdict | of_the_answers
