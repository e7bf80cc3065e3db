"""Choosing target images for a person to label."""

from collections.abc import Sequence
from pathlib import Path

import torch

from tcpl_plugin.data.domains import Data, Domain
from tcpl_plugin.data.sampling import generator_for
from tcpl_plugin.evaluation.predictions import predict
from tcpl_plugin.evaluation.suggestion import worth_labelling
from tcpl_plugin.report.labelling_pages import write_suggestion_page
from tcpl_plugin.runs.pages.worksheets import suggested_sheet
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.passes import pooled_features
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.outputs import Output

COLUMNS = ("path", "label", "predicted")


def suggest(
    run: StoredRun,
    count: int,
    out: Path,
    *,
    target: Data | None = None,
    labels: Sequence[Path] = (),
    random: bool = False,
) -> int:
    """Return how many were written. Images in `labels`, or labelled for the run, are passed over."""
    if count < 1 or out.suffix.lower() != ".csv":
        raise TcplError("Give --count 1 or more, and --out a name that ends in .csv.")
    domain = run.training_domain("target", target)
    output = Output("suggest", [*domain.paths, *run.inputs(), *labels])
    page = out.with_suffix(".html")
    output.check(out, page)
    labelled = _already_labelled(run, domain, labels)
    if labelled.all():
        raise TcplError("Every image of the target has a label already.")
    classifier, views = run.encoded(domain)
    predictions, seed = predict(classifier, views), run.config().seed
    if random:
        order = torch.randperm(len(domain), generator=generator_for(seed, "suggestion"))
        chosen = order[~labelled[order]][:count].tolist()
    else:
        confidence = torch.from_numpy(predictions.confidence).float()
        chosen = worth_labelling(pooled_features(classifier, views), confidence, labelled, count, seed)
    sheet = suggested_sheet(run, domain, chosen, classifier, views, predictions)
    output.write_csv(out, COLUMNS, [(str(case.path), "", case.label) for case in sheet.cases])
    write_suggestion_page(sheet, page, out, output, for_testing=random)
    return len(chosen)


def _already_labelled(run: StoredRun, domain: Domain, labels: Sequence[Path]) -> torch.Tensor:
    """With any second copy of an image, which is not worth a label of its own."""
    seen, marks = set[str](), run.target_record.were_labelled(domain.digests)
    if labels:
        others = run.read(labels)
        seen = {digest for digest, name in zip(others.digests, others.names, strict=True) if name}
    for row, digest in enumerate(domain.digests):
        marks[row] |= digest in seen
        seen.add(digest)
    return torch.tensor(marks)
