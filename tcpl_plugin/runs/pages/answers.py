"""Setting the model's answers beside what else is known of some images, and the commands that follow from them."""

import re
from collections.abc import Sequence
from pathlib import Path

from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.views import Views
from tcpl_plugin.evaluation.predictions import predict
from tcpl_plugin.report.cases import Case
from tcpl_plugin.report.commands import Commands
from tcpl_plugin.report.explanation import Explanation
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.utils.sampling import UNSET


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
    if numbered := re.fullmatch(r"(.+)-(\d+)-[0-9a-f]{8}", run.name):
        name = f"{numbered[1]}-{int(numbered[2]) + 1}"
    else:
        name = f"{run.name}-2"
    return Commands(run, run.parent / name, RunFolder(run).model.stat().st_mtime_ns)
