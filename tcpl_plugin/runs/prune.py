"""A new run without some of its prototypes or remembered images. No label has a say in what goes."""

import os
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.evaluation.faithfulness import contributions
from tcpl_plugin.evaluation.predictions import predict, score, target_metrics
from tcpl_plugin.evaluation.validators import validate
from tcpl_plugin.runs.audit import flagged_units, neighbours_and_predictions
from tcpl_plugin.runs.evidence_store import EvidenceStore
from tcpl_plugin.runs.folder import RUN_OUTPUT, RunFolder
from tcpl_plugin.runs.lineage import read_source_features, write_source_features
from tcpl_plugin.runs.model_file import save_model
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.passes import collect
from tcpl_plugin.utils.errors import TcplError, bulleted, suggestion
from tcpl_plugin.utils.features import Features

OF_THE_ANSWERS = ("verdict", "estimated_accuracy", "changed_share", "unknown_share")


def prune(
    run: StoredRun,
    out: Path,
    *,
    units: Sequence[str] = (),
    images: Sequence[Path] = (),
    flagged: bool = False,
    fraction: float = 0,
    target: Path | None = None,
) -> dict[str, Any]:
    """Write the pruned run to `out`, and return what went and what that changed on the target."""
    head = run.head
    if not (units or images or flagged or fraction):
        raise TcplError("Say what to remove, with --units, --images, --flagged or --fraction.")
    if not 0 <= fraction < 1:
        raise TcplError("--fraction lies between 0 and 1, such as 0.5.")
    in_use, doomed = run.units_in_use(), _named(run, units) | _from_images(run, images)
    if emptied := list(compress(run.card.classes.names, in_use.any(1) & ~(in_use & ~doomed).any(1))):
        raise TcplError(f"Each class must keep a {head.unit_name}, and these would have none:{bulleted(emptied)}")
    domain, folder = run.training_domain("target", target), RunFolder(out)
    # What was measured on the parent says nothing of this run, and only the target is at hand to measure again.
    metrics = {name: value for name, value in run.folder.read_metrics().items() if not name.startswith("test_")}
    log = run.folder.read_log()
    run.store.check(head)
    with folder.writing(inputs=[*run.inputs(), domain.origin, *domain.paths]):
        usefulness, before = _usefulness(run, domain), _results(run, domain)
        if flagged:
            best = usefulness.masked_fill(doomed | ~in_use, -torch.inf).argmax(1, keepdim=True)
            doomed |= flagged_units(run, *neighbours_and_predictions(run, domain)).scatter(1, best, False)
        ranks = (
            usefulness.masked_fill(doomed, -torch.inf).masked_fill(~in_use, torch.inf).argsort(stable=True).argsort()
        )
        doomed |= ranks < (fraction * in_use.sum(1, keepdim=True)).long()
        weights = head.unit_weights().detach().cpu().clone()
        head.remove(doomed.to(run.device))
        rise = (head.unit_weights().detach().cpu() / weights)[in_use & ~doomed].nan_to_num(1).max().item()
        after = _results(run, domain)
        change = {
            "removed": run.unit_names(doomed),
            "answers_changed": int((before[0] != after[0]).sum()),
            "accuracy_before": before[1]["target_accuracy"],
            "accuracy_after": after[1]["target_accuracy"],
        }
        if rise > 1:
            change["note"] = (
                f"In each class that lost a {head.unit_name}, the weights of those that remain rise, by up to "
                f"{rise:.2f} times, so that its score stays comparable with the other classes'."
            )
        if change["answers_changed"]:
            metrics = {name: value for name, value in metrics.items() if name not in OF_THE_ANSWERS}
        metrics |= after[1] | {"validators": validate(*run.encoded(domain))}
        folder.clear()
        RUN_OUTPUT.write_bytes(folder.config, run.folder.config.read_bytes())
        EvidenceStore(folder.evidence).copy_from(run.store, head)
        run.target_record.write(folder.target_record)
        if not images and (features := read_source_features(run.folder.source_features)):  # they hold those images too
            write_source_features(folder.source_features, *features)
        folder.write_log(log)
        folder.write_metrics(metrics | {"pruned": {"from": str(run.folder.path), **change}})
        save_model(folder.model, run.classifier, run.card)
    return change


def _named(run: StoredRun, units: Sequence[str]) -> Tensor:
    in_use = run.units_in_use()
    position_of = dict(zip(run.unit_names(in_use), in_use.nonzero().tolist(), strict=True))
    if unknown := [f"'{name}'.{suggestion(name, position_of)}" for name in units if name not in position_of]:
        raise TcplError(f"The run has no such units. Name each as CLASS:NUMBER:{bulleted(unknown)}")
    marks = torch.zeros_like(in_use)
    for name in units:
        marks[tuple(position_of[name])] = True
    return marks


def _from_images(run: StoredRun, images: Sequence[Path]) -> Tensor:
    """An image is named by where it lies, or by the end of the path that it had in training."""
    in_use, keys = run.units_in_use(), run.head.origins().in_use()
    originals = [run.store.original(*key) for key in keys]
    marks = torch.zeros_like(in_use)
    for image in images:
        absolute = Path(os.path.abspath(image))
        found = {path for path in originals if path == absolute or path.parts[-len(image.parts) :] == image.parts}
        if len(found) != 1:
            fault = "is not among the run's evidence" if not found else "fits several images; give more of its path"
            raise TcplError(f"{image} {fault}. {run.folder.evidence / 'paths.json'} lists them.")
        marks[in_use] |= torch.tensor([path in found for path in originals])
    return marks


def _usefulness(run: StoredRun, domain: Domain) -> Tensor:
    """(C, U): all that each unit contributes to the winning scores on a domain."""
    head = run.head

    def measure(encoded: Features) -> list[Tensor]:
        winners = head.scores(head(encoded)).argmax(1)
        evidence = head.evidence(encoded, winners)
        return [winners, evidence.units.clamp(min=0), contributions(evidence)]

    winners, units, amounts = collect("weighing", *run.encoded(domain), measure)
    return torch.zeros(run.units_in_use().shape).index_put((winners[:, None], units), amounts, accumulate=True)


def _results(run: StoredRun, domain: Domain) -> tuple[Any, dict[str, Any]]:
    predictions, classes = predict(*run.encoded(domain)), run.card.classes
    truth = classes.labels(domain).masked_fill(torch.tensor(run.target_record.were_labelled(domain.digests)), UNSET)
    return predictions.classes, target_metrics(score(predictions, truth.numpy(), classes.true_names, None))
