"""Working out what `tcpl explain` shows."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tcpl_plugin.data.domains import Images
from tcpl_plugin.report.explanation import Explanation
from tcpl_plugin.report.explanation_pages import checked_output, write_explanations
from tcpl_plugin.report.labelling_pages import Worksheet
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.runs.pages.answers import cases_of, commands_for
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils.errors import TcplError

MOST_PAIRS = 400
"""A page has every class's evidence for every image if that makes no more pairs than this."""


def explainer_of(run: StoredRun) -> Explainer:
    run.store.check(run.head)
    return Explainer(run.classifier, run.card, run.store, run.is_frozen)


def explain(
    run: StoredRun, data: Images, *, out: str | Path | None = None, why_not: str | Sequence[str] = ()
) -> list[Explanation]:
    """Explain each image, and with `out` write the page and its files there."""
    explainer, why_not = explainer_of(run), [why_not] if isinstance(why_not, str) else why_not
    explainer.numbers(why_not)  # refuses a wrong name before any image is read
    images, classes = run.read(data), run.card.classes
    if out is None:
        return explainer.explain(images, run.encoded(images), why_not)
    output, truth, before = checked_output(Path(out), [images.origin, *images.paths, *run.inputs()]), [], []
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
