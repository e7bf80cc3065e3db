"""Choosing target images for a person to label: to teach the run, or to check it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from random import SystemRandom
from typing import Literal

import torch

from tcpl_plugin.data.domains import Data, Domain
from tcpl_plugin.evaluation.draws import CHOSEN, RANDOM, cells, changed_pool
from tcpl_plugin.evaluation.predictions import predict
from tcpl_plugin.evaluation.suggestion import worth_labelling
from tcpl_plugin.runs.checking import changed_answers
from tcpl_plugin.runs.lineage import DIGEST_LENGTH
from tcpl_plugin.runs.pages.labelling import write_labelling_page
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.outputs import Output


def suggest(
    run: StoredRun,
    count: int,
    out: Path,
    *,
    target: Data | None = None,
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
    output, page = Output("suggest", [*domain.paths, *run.inputs(), *labels]), out.with_suffix(".html")
    output.check(out, page)
    keys, record = [digest[:DIGEST_LENGTH] for digest in domain.digests], run.target_record
    taken = {*record.labelled, *record.held_out, *_labelled_in(run, labels)}
    if draw == "useful":
        taken |= _in_random_sheets(run, [file for file in output.files_in(out.parent) if file != out])
    pool, wanted = _changed(run, domain, keys) if draw == "changed" else (RANDOM, set(keys))
    # A second copy of an image is not worth a label of its own.
    free = sorted({key: row for row, key in enumerate(keys) if key in wanted and key not in taken}.values())
    if not free:
        among = "changed answer" if draw == "changed" else "image of the target"
        raise TcplError(f"Every {among} has a label already, or is held out for checking.")
    if draw == "useful":
        rows, answers = _most_useful(run, domain, free, count)
        extra = {"predicted": answers, "drawn": [CHOSEN] * len(rows)}
    else:
        rows = SystemRandom().sample(free, min(count, len(free)))
        extra = {"drawn": cells(pool, len(rows))}
    write_labelling_page(run, domain, rows, page, output, drawn=extra["drawn"], blind=draw != "useful", target=target)
    columns = {"path": [str(domain.paths[row]) for row in rows], "label": [""] * len(rows), **extra}
    output.write_csv(out, list(columns), zip(*columns.values(), strict=True))
    return len(rows)


def _most_useful(run: StoredRun, domain: Domain, free: list[int], count: int) -> tuple[list[int], list[str]]:
    """Rows of the domain, and the run's answers for them."""
    found, passed_over = predict(*run.encoded(domain)), torch.ones(len(domain), dtype=torch.bool)
    passed_over[free] = False
    pooled, confidence = torch.from_numpy(found.pooled), torch.from_numpy(found.confidence).float()
    rows = worth_labelling(pooled, confidence, passed_over, count, run.config().seed)
    return rows, [run.card.classes.predicted_names[label] for label in found.classes[rows]]


def _changed(run: StoredRun, domain: Domain, keys: list[str]) -> tuple[str, set[str]]:
    """The name of the pool of changed answers, and its images."""
    record = run.target_record
    if not record.baseline or not record.answers:
        raise TcplError(
            f"{run.folder.path} has no changed answers on record: it did not adapt, or an earlier release made it. "
            "To measure its accuracy, use --random."
        )
    if not (changed := set(changed_answers(record))):
        raise TcplError("Adapting changed no answer, so the run is exactly as accurate on its target as its baseline.")
    if missing := changed.difference(keys):
        raise TcplError(
            f"{domain.origin} lacks {len(missing)} of the {len(changed)} images whose answers changed, so a sample "
            "would not be fair. Give the run's whole target with --target."
        )
    return changed_pool(changed), changed


def _labelled_in(run: StoredRun, labels: Sequence[Path]) -> set[str]:
    if not labels:
        return set()
    others = run.read(labels)
    return {digest[:DIGEST_LENGTH] for digest, name in zip(others.digests, others.names, strict=True) if name}


def _in_random_sheets(run: StoredRun, files: list[Path]) -> set[str]:
    found = set()
    for file in (file for file in files if file.suffix.lower() == ".csv"):
        with suppress(TcplError):  # the sheet of a target that has gone
            sheet = run.read(file)
            rows = zip(sheet.digests, sheet.drawn, strict=False)
            found |= {digest[:DIGEST_LENGTH] for digest, cell in rows if cell.startswith(RANDOM)}
    return found
