"""A model's predictions on a whole domain, and their scores against labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tcpl_plugin.data.views import Views
from tcpl_plugin.evaluation.accuracy import accuracies, rejection_curve
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.passes import collect
from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.sampling import UNSET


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
        decision, linear = classifier.decide(encoded, output := head(encoded)), head.linear_logits(output)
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
