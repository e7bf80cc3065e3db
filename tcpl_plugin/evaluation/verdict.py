"""Whether adapting helped. Only labels can say, and only on the answers that it changed do two models differ."""

import hashlib
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tcpl_plugin.data.domains import CORRECTED, Domain
from tcpl_plugin.utils.sampling import UNSET

LEVEL = 0.05
"""How often a model that is no better than the baseline may be called better, and likewise worse."""
PRIOR = 0.5
"""Jeffreys' prior count of each outcome, under which the intervals have about their nominal coverage."""
SIMULATIONS = 20_000
LABELS_TO_CHECK = 20
UNMEASURED: dict[str, Any] = {"verdict": "unsure", "gain": None, "gain_interval": None}

RANDOM = "random"
CHOSEN = "chosen"
"""For images that `suggest` picked, to teach the model."""
_CELL = re.compile(r"(random|changed in [0-9a-f]{8}) no\. (\d+)")


def measure_gain(before: np.ndarray, after: np.ndarray, truth: np.ndarray, sampled: np.ndarray) -> dict[str, Any]:
    """How much more accurate one model's answers on N images are than a baseline's, from the labels of some.

    Args:
        before: (N,). The baseline's classes.
        after: (N,). The model's.
        truth: (N,). The true classes, or -1.
        sampled: (N,). Marks the changed answers that were drawn at random to be labelled. They stand for the rest.
            One that was left without a label counts against either claim. With none, there is a gain only if the
            unlabelled images could not change its sign.

    Returns:
        `verdict`, `gain` and `gain_interval`, in points on all N. The interval holds the gain 9 times in 10 or more.
    """
    known_wins = int((after == truth).sum() - (before == truth).sum())
    unlabelled = int(((before != after) & (truth == UNSET)).sum())
    if (truth[sampled] != UNSET).any():
        net_wins = known_wins + _net_wins(before[sampled], after[sampled], truth[sampled], unlabelled)
    elif (truth != UNSET).any() and (not unlabelled or abs(known_wins) > unlabelled):
        net_wins = known_wins + np.array([0, -unlabelled, unlabelled])
    else:
        return dict(UNMEASURED)
    return _verdict(net_wins / len(truth))


def measure_gain_on_sample(before: np.ndarray, after: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
    """As `measure_gain`, for N images that stand for any number of others like them."""
    return _verdict(_net_wins(before, after, truth, None)) if (truth != UNSET).any() else dict(UNMEASURED)


def _net_wins(before: np.ndarray, after: np.ndarray, truth: np.ndarray, count: int | None) -> np.ndarray:
    """Wins less losses among `count` more images, or for None as a share: the estimate and its two limits.

    The limits are quantiles of a Dirichlet-multinomial posterior.
    """
    won, lost, skipped = (int(((before != after) & (column == truth)).sum()) for column in (after, before, UNSET))
    tied = len(truth) - won - lost - skipped

    def lower_limit(wins: int, losses: int) -> float:
        generator = np.random.default_rng(0)
        shares = generator.dirichlet(np.array([wins, losses, tied]) + PRIOR, SIMULATIONS)
        outcomes = shares if count is None else generator.multinomial(count, shares)
        two_sided, one_sided = np.quantile(outcomes[:, 0] - outcomes[:, 1], [LEVEL / 2, LEVEL], method="lower")
        # The sign is tested at LEVEL, so that the interval leaves out 0 exactly when there is a verdict.
        return one_sided if one_sided > 0 >= two_sided else two_sided

    estimate = (won - lost) / (won + lost + tied) * (1 if count is None else count)
    low = lower_limit(won, lost + skipped)
    high = -lower_limit(lost, won + skipped)
    return np.array([estimate, min(low, estimate), max(high, estimate)])


def _verdict(shares: np.ndarray) -> dict[str, Any]:
    gain, low, high = (100 * shares + 0.0).tolist()
    verdict = "helped" if low > 0 else "harmed" if high < 0 else "unsure"
    return {"verdict": verdict, "gain": gain, "gain_interval": [low, high]}


def in_words(metrics: dict[str, Any], run: Path | str | None = None) -> str:
    """What metrics.json says of adapting, a sentence a line. With the `run`'s folder, also the command to check it."""
    adapted, changed = metrics.get("adapted", True), metrics.get("changed_images")
    lines = [] if adapted else ["This run did not adapt."]
    if adapted and changed is not None:
        lines.append(
            f"Adapting changed {changed:,} of the target's answers ({metrics['changed_share']:.0%}). "
            f"The baseline is {metrics.get('baseline_description') or metrics['baseline']}."
        )
    if metrics.get("labels") and metrics.get("labeler"):
        lines.append(f"It learned from your {metrics['labels']:,} labels, with the labeler `{metrics['labeler']}`.")
    low, high = metrics.get("gain_interval") or (-100, 100)
    if low == high == 0:
        lines.append("It is exactly as accurate as the baseline on these images.")
    elif metrics.get("gain") is not None:
        opening = {"helped": "It helped", "harmed": "It did harm", "unsure": "It is unsure whether it helped"}
        limits = f"between {low:+.1f} and {high:+.1f}" if low < high else "exact for this target"
        lines.append(f"{opening[metrics['verdict']]}: {metrics['gain']:+.1f} points over the baseline, {limits}.")
    elif adapted and metrics.get("baseline", "") is None:
        lines.append("It has no fair baseline, and so no verdict. Compare it with the same training without our parts.")
    elif adapted and changed != 0:
        lines.append("No labels show whether it helped, so the verdict is unsure.")
    lines += [
        f"Accuracy is {metrics[f'{role}accuracy']:.1f}% on {metrics[f'{role}images']:,} labelled "
        f"{role.replace('_', ' ')}images (95% interval {interval[0]:.0f} to {interval[1]:.0f})."
        for role in ("", "test_", "target_")
        if (interval := metrics.get(f"{role}accuracy_interval"))
    ]
    if run is not None and adapted and changed and metrics["verdict"] == "unsure" and low < high:
        count = min(LABELS_TO_CHECK, changed)
        lines += [
            f"To check, label {count} of the changed answers. This writes a page for that, and says what to run next:",
            f"  tcpl suggest {shlex.quote(str(run))} --changed --count {count} --out changed.csv",
        ]
    return "\n".join(lines)


class Draw(NamedTuple):
    """Marks (N,) on a labelled domain's images."""

    random: np.ndarray
    """SampledBatch at random from all images. They measure accuracy, and the gain over the baseline."""
    changed: np.ndarray
    """SampledBatch at random from the answers that this run changed. They measure only the gain."""
    plain: np.ndarray
    """The file does not say how they were drawn. If all of them are labelled, they count as `random` too."""


def changed_pool(digests: Iterable[str]) -> str:
    """Names a set of changed answers, so that a sample of them is not taken for one of another run's."""
    return f"changed in {hashlib.sha256(' '.join(sorted(digests)).encode()).hexdigest()[:8]}"


def cells(pool: str, count: int) -> list[str]:
    """The column `drawn`, for a sample of `RANDOM` or of a `changed_pool`."""
    return [f"{pool} no. {place}" for place in range(1, count + 1)]


def read_draw(domain: Domain, changed: Iterable[str] = ()) -> Draw:
    """`changed` holds the digests of the answers that the run changed.

    The rows after the last one with a label were not reached, and are no part of a sample.
    """
    column = domain.drawn or [""] * len(domain)
    found = [_CELL.fullmatch(cell) for cell in column]
    places = np.array([int(match[2]) if match else 0 for match in found])
    plain = (places == 0) & np.array([cell not in (CHOSEN, CORRECTED) for cell in column])
    labelled = np.array([name is not None for name in domain.names])

    def reached(pool: str) -> np.ndarray:
        members = np.array([bool(match and match[1] == pool) for match in found])
        return members & (places <= places[members & labelled].max(initial=0))

    return Draw(reached(RANDOM) | (plain & labelled[plain].all()), reached(changed_pool(changed)), plain)
