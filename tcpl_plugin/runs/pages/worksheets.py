"""Working out what the pages of `explain` and `suggest` show."""

from contextlib import suppress
from dataclasses import replace

from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.views import Views
from tcpl_plugin.evaluation.neighbours import NearestSoFar, nearest_images
from tcpl_plugin.evaluation.predictions import Predictions
from tcpl_plugin.heads.evidence import EvidenceHead
from tcpl_plugin.report.labelling_pages import Worksheet
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.runs.pages.answers import Answers
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.utils.errors import TcplError


def explained_sheet(run: StoredRun, domain: Domain) -> Worksheet:
    classes, nearest, truth, before = run.card.classes, NearestSoFar(), None, None
    # Both only serve the page's filters, and a model explains without them.
    with suppress(TcplError):
        truth = classes.labels(domain).tolist()
    with suppress(TcplError):
        before = (
            run.target_record.predictions_before(domain.digests) if run.folder.read_metrics().get("adapted") else None
        )
    answers = Answers(domain, classes, truth, before)
    cases = [
        replace(answers.case(row, item.label, item.confidence), explanation=item)
        for row, item in enumerate(run.explain(domain, nearest))
    ]
    illustrations = Explainer(run.classifier, run.card, run.store).illustrations(nearest.neighbours(), domain.paths)
    return Worksheet(domain, cases, classes.names, illustrations)


def suggested_sheet(
    run: StoredRun, domain: Domain, rows: list[int], classifier: Classifier, views: Views, predictions: Predictions
) -> Worksheet:
    """Whatever labels the target may have stay off the page."""
    explainer = illustrations = None
    if isinstance(classifier.head, EvidenceHead):
        run.store.check(classifier.head)
        explainer = Explainer(classifier, run.card, run.store)
        illustrations = explainer.illustrations(nearest_images(classifier, views), domain.paths)
    cases = Answers(domain, run.card.classes).explained(rows, predictions, explainer, views)
    return Worksheet(domain, cases, run.card.classes.names, illustrations)
