"""Whether adapting helped, from no labels: the run's predictions and the source-only model's, against the consensus."""

from typing import Any

import torch
from torch import Tensor

from tcpl_plugin.labelers.consensus import Votes

LEAST_CHANGE = 3
"""Points of estimated accuracy, below which nothing is claimed."""
MOST_OPPOSITION = 2
"""Points by which the source-only model's own view of each neighbourhood may favour its predictions over the run's."""
LEAST_FOOTHOLD = 50
"""If the source-only model seems less accurate, the consensus, which grows from it, may be wrong throughout."""


def expected_accuracy(chances: Tensor, predictions: Tensor) -> float:
    """In percent. A prediction for which `chances` has no column counts as wrong."""
    return 100 * float(torch.nn.functional.pad(chances, (0, 1)).gather(1, predictions[:, None]).mean())


def judge(votes: Votes, predictions: Tensor, names: list[str], judged: Tensor, adapted: bool) -> dict[str, Any]:
    """The keys of metrics.json. `judged` marks the images whose labels were not given.

    Those called (unknown) are left out too: the consensus called them so, and would only agree with itself.
    """
    shares = votes.labels.bincount(minlength=len(names)) / len(votes.labels)
    has_class = predictions < votes.support.shape[1]
    judged = next(marks for marks in (judged & has_class, has_class, ~has_class) if marks.any())
    after = predictions[judged]
    before = votes.source_only[judged] if adapted else after
    estimate, baseline = (expected_accuracy(votes.probabilities[judged], made) for made in (after, before))
    opposition = expected_accuracy(votes.support[judged], before) - expected_accuracy(votes.support[judged], after)
    verdict = "harmed" if estimate <= baseline - LEAST_CHANGE else "unsure"
    if estimate >= baseline + LEAST_CHANGE and opposition < MOST_OPPOSITION and baseline >= LEAST_FOOTHOLD:
        verdict = "helped"
    return {
        "verdict": verdict,
        "estimated_accuracy": estimate,
        "estimated_source_only_accuracy": baseline,
        "class_shares": dict(zip(names, shares.tolist(), strict=False)),
        "adapted": adapted,
        "changed_share": float((after != before).float().mean()),
        "unknown_share": float((~has_class).float().mean()),
        "stranger_share": float(votes.stranger_share),
    }


def in_words(metrics: dict[str, Any]) -> str:
    """The verdict as one sentence."""
    estimate, baseline = metrics["estimated_accuracy"], metrics["estimated_source_only_accuracy"]
    finding = f"judged without labels, accuracy is about {estimate:.0f}%"
    if metrics["adapted"]:
        finding += f", against {baseline:.0f}% from the source alone"
    if share := metrics.get("unknown_share"):
        finding += f", leaving out the {share:.0%} of images that it calls (unknown), which only labels can check"
    openings = {
        "helped": "Adapting helped",
        "harmed": "Adapting did harm",
        "unsure": "It is unsure whether adapting helped",
    }
    sentence = f"{openings[metrics['verdict']] if metrics['adapted'] else 'This run did not adapt'}: {finding}"
    for role in ("test", "target"):
        if (interval := metrics.get(f"{role}_accuracy_interval")) is not None:
            return (
                f"{sentence}; measured on {metrics[f'{role}_images']:,} labelled images kept out of training, it is "
                f"{metrics[f'{role}_accuracy']:.0f}% (95% interval {interval[0]:.0f} to {interval[1]:.0f})."
            )
    return f"{sentence}."
