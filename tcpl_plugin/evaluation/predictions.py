"""A model's predictions on a whole domain, and their scores against labels, in percent."""

import math
from dataclasses import dataclass
from statistics import NormalDist, harmonic_mean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tcpl_plugin.data.views import Views
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.passes import collect
from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.sampling import UNSET

REJECTION_RATES = [step / 20 for step in range(20)]
Z_95 = NormalDist().inv_cdf(0.975)


def confusion_matrix(labels: np.ndarray, predictions: np.ndarray, num_classes: int) -> np.ndarray:
    """Counts, with a row for each true class."""
    return np.bincount(labels * num_classes + predictions, minlength=num_classes**2).reshape(num_classes, num_classes)


def accuracies(labels: np.ndarray, predictions: np.ndarray, names: list[str]) -> dict[str, object]:
    """Means are over the classes that occur, as VisDA is reported. The last of `names` is for all other classes."""
    confusion = confusion_matrix(labels, predictions, len(names))
    by_class = {name: 100 * int(confusion[c, c]) / int(n) for c, name in enumerate(names) if (n := confusion[c].sum())}
    occurs, hits = confusion.sum(1) > 0, confusion.diagonal()
    result: dict[str, object] = {
        "accuracy": 100 * float((labels == predictions).mean()),
        "accuracy_interval": wilson_interval(int(hits.sum()), len(labels)),
        "class_accuracy": float(np.mean(list(by_class.values()))),
        "macro_f1": 100 * float((2 * hits[occurs] / (confusion.sum(0) + confusion.sum(1))[occurs]).mean()),
        "by_class": by_class,
    }
    if occurs[-1] and occurs[:-1].any():
        *known, recall = by_class.values()
        result["h_score"] = float(harmonic_mean([float(np.mean(known)), recall]))
    return result


def wilson_interval(right: int, count: int, skipped: int = 0) -> list[float]:
    """Where the true accuracy lies, with 95% confidence, if the images were drawn at random.

    Those that were drawn but `skipped` by the person who labelled may be wrong or right.
    """
    drawn = count + skipped
    return [100 * _wilson_limit(right, drawn, -Z_95), 100 * _wilson_limit(right + skipped, drawn, Z_95)]


def _wilson_limit(hits: int, count: int, z: float) -> float:
    """As `scipy.stats.binomtest` gives it, whose import takes as long as a cached run's steps."""
    if hits == (0 if z < 0 else count):
        return hits / count
    spread = math.sqrt(hits * (count - hits) / count + z**2 / 4)
    return (hits + z**2 / 2 + z * spread) / (count + z**2)


def rejection_curve(correct: np.ndarray, certainty: np.ndarray) -> dict[str, object]:
    """The accuracy of what is kept at each rate, and its mean over every possible number of rejections (`area`).

    Images that tie count with their group's accuracy, which is what breaking the tie at random gives on average.
    """
    _, group, sizes = np.unique(-certainty, return_inverse=True, return_counts=True)
    expected = np.repeat(np.bincount(group, weights=correct) / sizes, sizes)
    accuracy_of_top = 100 * expected.cumsum() / np.arange(1, len(correct) + 1)
    kept = [max(1, len(correct) - round(rate * len(correct))) for rate in REJECTION_RATES]
    return {
        "rates": REJECTION_RATES,
        "accuracy": [float(accuracy_of_top[count - 1]) for count in kept],
        "area": float(accuracy_of_top.mean()),
    }


def fit_calibration(confidence: np.ndarray, correct: np.ndarray) -> list[list[float]]:
    """The knots [confidences, chances of being right] of an isotonic fit; apply them with `numpy.interp`."""
    from sklearn.isotonic import IsotonicRegression

    fit = IsotonicRegression(y_min=0, y_max=1).fit(confidence.astype(float), correct.astype(float))
    return [fit.X_thresholds_.tolist(), fit.y_thresholds_.tolist()]


def rejected(certainty: np.ndarray, rate: float) -> np.ndarray:
    """Marks the `rate` of images with the lowest certainty."""
    marks = np.zeros(len(certainty), dtype=bool)
    marks[np.argsort(certainty, kind="stable")[: round(rate * len(certainty))]] = True
    return marks


@dataclass(frozen=True)
class Predictions:
    classes: np.ndarray
    """The number of classes stands for an image of none."""
    confidence: np.ndarray
    probabilities: np.ndarray
    certainty: np.ndarray
    """Ranks as `confidence` does, but goes on telling images apart where that has reached 1."""
    linear: tuple[np.ndarray, np.ndarray] | None
    """The predictions and confidences of the head's linear classifier."""
    pooled: np.ndarray
    """(N, D). The backbone's features."""


def predict(classifier: Classifier, views: Views) -> Predictions:
    head = classifier.head

    def measure(encoded: Features) -> list[Tensor]:
        output = head(encoded)
        decision = classifier.decide(encoded, output)
        linear = head.linear_logits(output)
        scores = decision.scores.cpu().double()
        confidence = head.confidence(scores) if classifier.confidence is None else decision.confidence
        columns = [decision.labels, confidence, decision.probabilities, scores.amax(1), encoded.pooled]
        return columns if linear is None else [*columns, linear.argmax(1), linear.cpu().double().softmax(1).amax(1)]

    found = map(torch.Tensor.numpy, collect("predicting", classifier, views, measure))
    classes, confidence, probabilities, score, pooled, *linear = found
    certainty = np.unique(np.stack([confidence, score], 1), axis=0, return_inverse=True)[1].ravel()
    return Predictions(
        classes, confidence, probabilities, certainty, (linear[0], linear[1]) if linear else None, pooled
    )


def score(
    predictions: Predictions, labels: np.ndarray, names: list[str], calibration: list[list[float]] | None
) -> dict[str, Any] | None:
    """Accuracy and rejection on the images that have a label; None if none has."""
    known = labels != UNSET
    if not known.any():
        return None
    truth = labels[known]
    result: dict[str, Any] = {
        "images": len(truth),
        **accuracies(truth, predictions.classes[known], names),
        "rejection": rejection_curve(predictions.classes[known] == truth, predictions.certainty[known]),
    }
    if predictions.linear is not None:
        classes, confidence = (column[known] for column in predictions.linear)
        certainty = confidence if calibration is None else np.interp(confidence, calibration[0], calibration[1])
        result["linear"] = {
            "accuracy": 100 * float((classes == truth).mean()),
            "calibration": "none" if calibration is None else "isotonic",
            "rejection": rejection_curve(classes == truth, certainty),
        }
    return result


def target_metrics(scores: dict[str, Any] | None, role: str = "target") -> dict[str, Any]:
    """The part of `score`'s result that metrics.json keeps."""
    names = "accuracy", "class_accuracy", "macro_f1", "h_score", "accuracy_interval", "images"
    return {f"{role}_{name}": scores and scores.get(name) for name in names}
