"""The earlier entry points, until their callers have moved to `explained` and `labelling`."""

from typing import Any

from tcpl_plugin.report.labelling_pages import Worksheet
from tcpl_plugin.runs.pages.answers import cases_of, commands_for
from tcpl_plugin.runs.pages.explained import explainer_of


def explained_sheet(run: Any, domain: Any) -> Worksheet:
    cases = cases_of(domain, run.card.classes, run.encoded(domain), explainer_of(run))
    return Worksheet(domain, run.card.classes.names, cases, commands_for(run.folder.path), "")


def suggested_sheet(run: Any, domain: Any, rows: list[int], *_: Any) -> Worksheet:
    cases = cases_of(images := domain.subset(rows), run.card.classes, run.encoded(images), None)
    return Worksheet(images, run.card.classes.names, cases, commands_for(run.folder.path), "")
