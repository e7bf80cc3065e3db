"""Whether adapting helped. Only labels can say, and only on the answers that it changed do two models differ."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np

from tcpl_plugin.data.sampling import UNSET

LEVEL = 0.05
"""How often a model that is no better than the baseline may be called better, and likewise worse."""
PRIOR = 0.5
"""Jeffreys' prior count of each outcome, under which the intervals have about their nominal coverage."""
SIMULATIONS = 20_000
LABELS_TO_CHECK = 20
UNMEASURED: dict[str, Any] = {"verdict": "unsure", "gain": None, "gain_interval": None}
BASELINES = {"source-only": "a classifier trained on the source alone", "own-model": "the model that you brought"}


def measure_gain(
    before: np.ndarray, after: np.ndarray, truth: np.ndarray, sampled: np.ndarray | None = None
) -> dict[str, Any]:
    """How much more accurate one model's answers on N images are than a baseline's, from the labels of some.

    Args:
        before: (N,). The baseline's classes.
        after: (N,). The model's.
        truth: (N,). The true classes, or -1.
        sampled: (N,). Marks the images that were drawn at random to be labelled, from all or from the changed. They
            stand for the rest. One that was left without a label counts against either claim. With no sample, the
            interval spans all that the unlabelled images could do.

    Returns:
        `verdict`, `gain` and `gain_interval`, in points on all N. The interval holds the gain 9 times in 10 or more.
    """
    if (truth == UNSET).all():
        return dict(UNMEASURED)
    changed = before != after
    settled = int((after == truth).sum() - (before == truth).sum())
    unsettled = int((changed & (truth == UNSET)).sum())
    if sampled is None or not sampled.any():
        return _verdict(np.array([settled, settled - unsettled, settled + unsettled]) / len(truth))
    counts = _outcomes(*(column[sampled & changed] for column in (before, after, truth)))
    return _verdict((settled + _net_wins(*counts, unsettled)) / len(truth))


def measure_gain_on_sample(before: np.ndarray, after: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
    """As `measure_gain`, for N images that stand for any number of others like them."""
    return _verdict(_net_wins(*_outcomes(before, after, truth), None))


def _outcomes(before: np.ndarray, after: np.ndarray, truth: np.ndarray) -> tuple[int, int, int, int]:
    """How many answers were put right, were spoilt, made no difference, and were changed but have no label."""
    changed = before != after
    won, lost, skipped = (int((changed & (column == truth)).sum()) for column in (after, before, UNSET))
    return won, lost, len(truth) - won - lost - skipped, skipped


def _net_wins(won: int, lost: int, tied: int, skipped: int, count: int | None) -> np.ndarray:
    """Wins less losses among `count` more images, or for None as a share: the estimate and its two limits.

    The limits are quantiles of a Dirichlet-multinomial posterior.
    """

    def lower_limit(wins: int, losses: int) -> float:
        generator = np.random.default_rng(0)
        shares = generator.dirichlet(np.array([wins, losses, tied]) + PRIOR, SIMULATIONS)
        outcomes = shares if count is None else generator.multinomial(count, shares)
        two_sided, one_sided = np.quantile(outcomes[:, 0] - outcomes[:, 1], [LEVEL / 2, LEVEL], method="lower")
        # The sign is tested at LEVEL, so that the interval leaves out 0 exactly when there is a verdict.
        return one_sided if one_sided > 0 >= two_sided else two_sided

    estimate = (won - lost) / max(1, won + lost + tied) * (1 if count is None else count)
    low, high = lower_limit(won, lost + skipped), -lower_limit(lost, won + skipped)
    return np.array([estimate, min(low, estimate), max(high, estimate)])


def _verdict(shares: np.ndarray) -> dict[str, Any]:
    gain, low, high = (100 * shares + 0.0).tolist()
    verdict = "helped" if low > 0 else "harmed" if high < 0 else "unsure"
    return {"verdict": verdict, "gain": gain, "gain_interval": [low, high]}


def in_words(metrics: dict[str, Any], run: Path | str | None = None) -> str:
    """What metrics.json says of adapting, a sentence a line. With the `run`'s folder, also the command to check it."""
    lines = [_gain_in_words(metrics)] if metrics.get("adapted", True) else ["This run did not adapt."]
    lines += [
        f"Accuracy is {metrics[f'{role}_accuracy']:.1f}% on {metrics[f'{role}_images']:,} labelled {role} images that "
        f"were not trained on (95% interval {interval[0]:.0f} to {interval[1]:.0f})."
        for role in ("test", "target")
        if (interval := metrics.get(f"{role}_accuracy_interval"))
    ]
    low, high = metrics.get("gain_interval") or (-100, 100)
    is_open = metrics.get("verdict") == "unsure" and low < high
    if run is not None and is_open and metrics.get("adapted", True) and metrics.get("changed_images"):
        folder, count = shlex.quote(str(run)), min(LABELS_TO_CHECK, metrics["changed_images"])
        lines += [
            f"To check, label {count} of the changed answers. This writes a page for that, and says what to run next:",
            f"  tcpl suggest {folder} --changed --count {count} --out changed.csv",
        ]
    return "\n".join(lines)


def _gain_in_words(metrics: dict[str, Any]) -> str:
    if metrics.get("changed_images") is None:
        changed = "The run does not record which answers adapting changed."
    else:
        changed = (
            f"Adapting changed {metrics['changed_images']:,} of the target's answers ({metrics['changed_share']:.0%}). "
            f"The baseline is {metrics.get('baseline_description') or BASELINES[metrics['baseline']]}."
        )
    if metrics.get("gain") is None:
        return changed + "\nWithout labels, it is unsure whether that helped." * (metrics.get("changed_images") != 0)
    low, high = metrics["gain_interval"]
    opening = {"helped": "It helped", "harmed": "It did harm", "unsure": "It is unsure whether it helped"}
    limits = f"between {low:+.1f} and {high:+.1f}" if low < high else "exact for this target"
    return f"{changed}\n{opening[metrics['verdict']]}: {metrics['gain']:+.1f} points over the baseline, {limits}."
