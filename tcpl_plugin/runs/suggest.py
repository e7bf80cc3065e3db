"""Choosing target images for a person to label: to teach the run, or to check it."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from random import SystemRandom
from typing import Literal

import torch
from torch import Tensor

from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.tables import NO_CHOICE, read_csv, read_text
from tcpl_plugin.evaluation.predictions import predict
from tcpl_plugin.evaluation.verdict import CHOSEN, RANDOM, cells, changed_pool
from tcpl_plugin.labelers.graph import LARGEST_SEARCH, Embedding, Graph
from tcpl_plugin.nn.head import EvidenceHead
from tcpl_plugin.report.pages import Worksheet, write_labelling
from tcpl_plugin.runs.cases import cases_of, commands_for, explainer_of
from tcpl_plugin.runs.checking import changed_answers, keys_of
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.outputs import Output


def suggest(
    run: StoredRun,
    count: int,
    out: Path,
    *,
    target: Sequence[Path] | None = None,
    labels: Sequence[Path] = (),
    draw: Literal["useful", "random", "changed"] = "useful",
) -> int:
    """Write a sheet and its page, and return how many images they hold.

    Images are passed over if they are labelled for the run or in `labels`, or held out as its test. Nor are those of a
    random sheet beside `out` offered for teaching. A sample is fresh each time, and shows none of the run's answers.
    """
    if count < 1 or out.suffix.lower() != ".csv":
        raise TcplError("Give --count 1 or more, and --out a name that ends in .csv.")
    domain = run.training_domain("target", target)
    output = Output("suggest", [*domain.paths, *run.inputs(), *labels])
    page = out.with_suffix(".html")
    is_spent = out in output.files_in(out.parent) and _is_stored(run, out)
    output.check(page)
    if not is_spent:
        output.check(out)
    keys, record = keys_of(domain), run.target_record
    taken = {*record.labelled, *record.source, *record.held_out}
    if labels:
        others = run.read(labels)
        taken.update(compress(keys_of(others), others.names))
    if draw == "useful":
        taken |= _in_random_sheets(run, [file for file in output.files_in(out.parent) if file != out])
    wanted = _changed(run, domain) if draw == "changed" else set(keys)
    # A second copy of an image is not worth a label of its own.
    free = sorted({key: row for row, key in enumerate(keys) if key in wanted and key not in taken}.values())
    if not free:
        among = "changed answer" if draw == "changed" else "image of the target"
        raise TcplError(f"Every {among} has a label already, or is held out for checking.")
    classes, commands = run.card.classes, commands_for(run.folder.path)
    if draw == "useful":
        images = domain.subset(_most_useful(run, domain, free, count))
        explainer = explainer_of(run) if isinstance(run.classifier.head, EvidenceHead) else None
        cases = cases_of(images, classes, run.encoded(images), explainer)
        columns = {"predicted": [case.label for case in cases], "drawn": [CHOSEN] * len(images)}
        moved = [argument for place in target or () for argument in ("--target", place.absolute())]
        train = commands.train(*moved, "--labels")
        sheet = Worksheet(images, classes.names, cases, commands, train, head=run.card.head)
    else:
        images = domain.subset(SystemRandom().sample(free, min(count, len(free))))
        columns = {"drawn": cells(changed_pool(wanted) if draw == "changed" else RANDOM, len(images))}
        sheet = Worksheet(images, classes.names, None, commands, commands.on_run("evaluate"), columns["drawn"])
    write_labelling(sheet, page, output)
    columns = {"path": list(map(str, images.paths)), "label": [""] * len(images), **columns}
    if is_spent:
        output.claim(out)
    output.write_csv(out, list(columns), zip(*columns.values(), strict=True))
    return len(images)


def _is_stored(run: StoredRun, file: Path) -> bool:
    """Whether the run holds all that a person has added to this sheet, which may then be replaced."""
    with suppress(TcplError):
        sheet = run.read(file)
        titles = read_csv(file, read_text(file), NO_CHOICE).titles
        given = {
            (key, name) for key, name in zip(sheet.digests, run.card.classes.given_names(sheet), strict=True) if name
        }
        stored = {(key, label.name) for key, label in run.labels.items()}
        return given <= stored and set(titles) <= {"path", "label", "predicted", "drawn"}
    return False


def _most_useful(run: StoredRun, domain: Domain, free: list[int], count: int) -> list[int]:
    found = predict(*run.encoded(domain))
    passed_over = torch.ones(len(domain), dtype=torch.bool)
    passed_over[free] = False
    return worth_labelling(torch.from_numpy(found.pooled), passed_over, count, run.config().seed)


def _changed(run: StoredRun, domain: Domain) -> set[str]:
    record = run.target_record
    if not record.baseline or not record.answers:
        raise TcplError(f"{run.folder.path} has no changed answers on record. To measure its accuracy, use --random.")
    changed = changed_answers(record)
    if not changed:
        raise TcplError("Adapting changed no answer, so the run is exactly as accurate on its target as its baseline.")
    missing = changed.difference(keys_of(domain))
    if missing:
        raise TcplError(
            f"{domain.origin} lacks {len(missing)} of the {len(changed)} images whose answers changed, so a sample "
            "would not be fair. Give the run's whole target with --target."
        )
    return changed


def _in_random_sheets(run: StoredRun, files: list[Path]) -> set[str]:
    found: set[str] = set()
    for file in (file for file in files if file.suffix.lower() == ".csv"):
        with suppress(TcplError):  # the sheet of a target that has gone
            sheet = run.read(file)
            found.update(compress(keys_of(sheet), (cell.startswith(RANDOM) for cell in sheet.drawn)))
    return found


def worth_labelling(pooled: Tensor, labelled: Tensor, count: int, seed: int) -> list[int]:
    """At most `count` images that are not marked as `labelled`, the most telling first."""
    from sklearn.cluster import KMeans

    points = Embedding.fit(pooled)(pooled)
    graph = Graph(points)
    points = (points + graph.smoothed(points)) / 2
    # A label also answers for its neighbours.
    weights = 1 / (1 + 10 * graph.from_target(labelled.float()[:, None])[:, 0])
    free = (~labelled).nonzero()[: max(LARGEST_SEARCH, 4 * count), 0]
    points, weights = points[free], weights[free]
    groups = KMeans(min(count, len(points.unique(dim=0))), n_init=3, random_state=seed)
    members = torch.from_numpy(groups.fit_predict(points.numpy(), sample_weight=weights.numpy())).long()
    distances = (points - torch.from_numpy(groups.cluster_centers_)[members]).norm(dim=1)
    by_weight = torch.zeros(groups.n_clusters).index_add(0, members, weights).argsort(descending=True, stable=True)
    centres = [int(distances.masked_fill(members != group, torch.inf).argmin()) for group in by_weight]
    return free[list(dict.fromkeys(centres + distances.argsort(descending=True).tolist()))[:count]].tolist()
