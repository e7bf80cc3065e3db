"""Setting the model's answers beside what else is known of a domain's images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.data.views import Views, batches
from tcpl_plugin.evaluation.predictions import Predictions
from tcpl_plugin.report.cases import Case
from tcpl_plugin.runs.explain import Explainer
from tcpl_plugin.training.passes import evaluating

LIKELIEST = 9
"""One for each key from 1 to 9."""


@dataclass(frozen=True)
class Answers:
    domain: Domain
    classes: Classes
    truth: Sequence[int] | None = None
    before: Sequence[int | None] | None = None
    """The source-only model's classes."""

    def case(self, row: int, label: str, confidence: float) -> Case:
        names = self.classes.predicted_names
        before = None if self.before is None else self.before[row]
        case = Case(self.domain.paths[row], label, confidence, before=None if before is None else names[before])
        if self.truth is None or (truth := self.truth[row]) == UNSET:
            return case
        # A class that the source lacks keeps its own name, and (unknown) is the right answer for it.
        name = names[truth] if truth < len(self.classes.names) else self.domain.names[row]
        return replace(case, truth=name, wrong=label != names[truth])

    def predicted(self, row: int, predictions: Predictions) -> Case:
        case = self.case(
            row, self.classes.predicted_names[predictions.classes[row]], float(predictions.confidence[row])
        )
        order = (-predictions.probabilities[row, : len(self.classes.names)]).argsort(kind="stable")
        return replace(case, likeliest=[self.classes.names[label] for label in order[:LIKELIEST]])

    def explained(
        self, rows: list[int], predictions: Predictions, explainer: Explainer | None, views: Views
    ) -> list[Case]:
        """With their evidence, if the head keeps any. `views` fit the explainer's classifier."""
        cases = [self.predicted(row, predictions) for row in rows]
        if explainer is None or not rows:
            return cases
        explanations = []
        with evaluating(explainer.classifier):
            for indices in batches("explaining", views, torch.tensor(rows)):
                paths, encoded = (
                    [self.domain.paths[n] for n in indices],
                    explainer.classifier.encode(views.clean(indices)),
                )
                explanations += explainer.explain(paths, encoded, self.domain.scale)
        return [replace(case, explanation=item) for case, item in zip(cases, explanations, strict=True)]
