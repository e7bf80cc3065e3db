"""A model's answers beside what else is known of some images: what `tcpl explain` and the other pages show."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.domains import Domain, Images
from tcpl_plugin.data.views import Views
from tcpl_plugin.evaluation.predictions import predict
from tcpl_plugin.report.cases import Case
from tcpl_plugin.report.explanation import Explanation
from tcpl_plugin.report.pages import Worksheet, checked_output, write_explanations
from tcpl_plugin.report.site import Commands
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.sampling import UNSET

MOST_PAIRS = 400
"""A page has every class's evidence for every image if that makes no more pairs than this."""


def cases_of(
    images: Domain,
    classes: Classes,
    encoded: tuple[Classifier, Views],
    explainer: Explainer | None,
    truth: Sequence[int] = (),
    before: Sequence[int | None] = (),
    why_not: Sequence[str] = (),
    rivals: Sequence[str] = (),
) -> list[Case]:
    """Each image's answer, and its evidence if there is an explainer.

    The evidence covers the image's true class and the baseline's answer, `before`, since those are what people ask
    about; and the classes in `why_not` and `rivals`, as in `Explainer.explain`.
    """
    names, unlabelled = classes.predicted_names, [UNSET] * len(images)
    right, earlier = (
        [None if c in (None, UNSET) else names[c] for c in part or unlabelled] for part in (truth, before)
    )
    answers: list[tuple[str, float, Explanation | None]]
    if explainer is None:
        found = predict(*encoded)
        answers = [(names[c], float(value), None) for c, value in zip(found.classes, found.confidence, strict=True)]
    else:
        others = [[true, old, *rivals] for true, old in zip(right, earlier, strict=True)]
        answers = [(item.label, item.confidence, item) for item in explainer.explain(images, encoded, why_not, others)]
    cases = []
    for row, (label, confidence, explanation) in enumerate(answers):
        # A class that the source lacks keeps its own name, and (unknown) is the right answer for it.
        shown = images.names[row] if right[row] == names[-1] else right[row]
        wrong = right[row] not in (None, label)
        cases.append(Case(images.paths[row], label, confidence, shown, wrong, earlier[row], explanation))
    return cases


def commands_for(run: Path) -> Commands:
    """New runs are numbered beside the run: `first` leads to `first-2-HASH`, and that to `first-3-HASH`."""
    run = run.absolute()
    numbered = re.fullmatch(r"(.+)-(\d+)-[0-9a-f]{8}", run.name)
    name = f"{numbered[1]}-{int(numbered[2]) + 1}" if numbered else f"{run.name}-2"
    return Commands(run, run.parent / name, RunFolder(run).model.stat().st_mtime_ns)


def explainer_of(run: StoredRun) -> Explainer:
    run.store.check(run.head)
    return Explainer(run.classifier, run.card, run.store, run.is_frozen)


def explain(
    run: StoredRun, data: Images, *, out: str | Path | None = None, why_not: str | Sequence[str] = ()
) -> list[Explanation]:
    """Explain each image, and with `out` write the page and its files there."""
    explainer = explainer_of(run)
    why_not = [why_not] if isinstance(why_not, str) else why_not
    explainer.numbers(why_not)  # refuses a wrong name before any image is read
    images, classes = run.read(data), run.card.classes
    if out is None:
        return explainer.explain(images, run.encoded(images), why_not)
    output = checked_output(Path(out), [images.origin, *images.paths, *run.inputs()])
    truth = []
    before = []
    # A model explains without either.
    with suppress(TcplError):
        truth = classes.labels(images).tolist()
    with suppress(TcplError):
        before = run.target_record.predictions_before(images.digests)
    rivals = classes.names if len(images) * len(classes.names) <= MOST_PAIRS else []
    cases = cases_of(images, classes, run.encoded(images), explainer, truth, before, why_not, rivals)
    commands = commands_for(run.folder.path)
    sheet = Worksheet(images, classes.names, cases, commands, commands.train("--labels"), head=run.card.head)
    write_explanations(sheet, Path(out), output, why_not)
    return [case.explanation for case in cases if case.explanation]
