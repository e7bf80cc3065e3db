"""Working out what the page of `tcpl suggest` shows."""

from collections.abc import Sequence
from pathlib import Path

from tcpl_plugin.data.domains import Data, Domain
from tcpl_plugin.heads.evidence import EvidenceHead
from tcpl_plugin.report.labelling_pages import Worksheet, write_labelling
from tcpl_plugin.runs.pages.answers import cases_of, commands_for
from tcpl_plugin.runs.pages.explained import explainer_of
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils.outputs import Output


def write_labelling_page(
    run: StoredRun,
    domain: Domain,
    rows: Sequence[int],
    page: Path,
    output: Output,
    *,
    drawn: Sequence[str] = (),
    blind: bool = False,
    target: Data | None = None,
) -> None:
    """Write the page on which a person labels some of a domain's images. Labels that they have stay off it.

    `drawn` holds each row's cell for that column of the saved file. A `blind` page is for measuring the model, which is
    therefore not run. `target` says where the domain lies, if that is not the run's target.
    """
    images, classes, commands = domain.subset(rows), run.card.classes, commands_for(run.folder.path)
    if blind:
        cases, next_command = None, commands.on_run("evaluate")
    else:
        explainer = explainer_of(run) if isinstance(run.classifier.head, EvidenceHead) else None
        cases = cases_of(images, classes, run.encoded(images), explainer)
        places = [target] if isinstance(target, str | Path) else target or []
        moved = [argument for place in places for argument in ("--target", Path(place).absolute())]
        next_command = commands.train(*moved, "--labels")
    write_labelling(Worksheet(images, classes.names, cases, commands, next_command, drawn), page, output)
