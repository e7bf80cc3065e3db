"""A finished run, opened for use."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tcpl_plugin.data.domains import Images
from tcpl_plugin.data.scaling import FIXED_SCALES
from tcpl_plugin.evaluation.accuracy import rejected
from tcpl_plugin.evaluation.predictions import predict, score
from tcpl_plugin.report.explanation import Explanation
from tcpl_plugin.report.explanation_pages import checked_output, write_explanations
from tcpl_plugin.runs.pages.worksheets import explained_sheet
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.outputs import Output

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    path: Path
    label: str
    confidence: float
    rejected: bool
    probabilities: dict[str, float] = field(default_factory=dict, repr=False, hash=False)
    """Of each class, and of (unknown) if the run knows of others."""


class Run:
    """What `load` returns. Its methods' `data` is a path, a PIL image, an array, a tensor, a Dataset or a list."""

    def __init__(self, stored: StoredRun) -> None:
        self._stored = stored

    @property
    def classes(self) -> list[str]:
        """The names of the C classes."""
        return list(self._stored.card.classes.names)

    @property
    def model(self) -> nn.Module:
        """In eval mode, on the run's device: inputs (B, 3, S, S) to scores (B, C), in the order of `classes`."""
        return self._stored.classifier

    @property
    def transform(self) -> Callable[[Any], Tensor]:
        """From a PIL image, an array, a tensor or a file's path to one input (3, S, S) of `model`, on the CPU."""
        card = self._stored.card
        return card.preprocessing.scaled(FIXED_SCALES[0] if card.scales is None else card.scales["target"])

    def predict(
        self, data: Images, *, reject_below: float | None = None, reject_rate: float | None = None
    ) -> list[Prediction]:
        """For each image: its `path`, `label`, `confidence`, `probabilities` by class, and whether it is `rejected`.

        Args:
            reject_below: Reject those whose confidence is lower.
            reject_rate: Or reject this share, the least certain.

        Example:
            (prediction,) = run.predict(PIL.Image.open("mug.jpg"), reject_below=0.8)
        """
        if reject_below is not None and reject_rate is not None:
            raise TcplError("Reject by a threshold or by a rate, not both.")
        if not 0 <= (reject_below or reject_rate or 0) <= 1:
            raise TcplError("A rejection threshold or rate lies between 0 and 1, such as 0.2.")
        domain, names = self._stored.read(data), self._stored.card.classes.predicted_names
        predictions = predict(self._stored.classifier, self._stored.views(domain.paths, domain.scale))
        marks = rejected(predictions.certainty, reject_rate or 0) | (predictions.confidence < (reject_below or 0))
        rows = zip(
            domain.paths, predictions.classes.tolist(), predictions.confidence.tolist(), marks.tolist(), strict=True
        )
        return [
            Prediction(Path(path), names[label], confidence, mark, dict(zip(names, chances.tolist(), strict=False)))
            for (path, label, confidence, mark), chances in zip(rows, predictions.probabilities, strict=True)
        ]

    def evaluate(self, data: Images) -> dict[str, Any]:
        """Accuracy and the accuracy-rejection curve, in percent, on the images that have a label."""
        stored, domain = self._stored, self._stored.read(data)
        card, labels = stored.card, stored.card.classes.required_labels(domain).numpy()
        if taught := sum(stored.target_record.were_labelled(domain.digests)):
            logger.warning("The run was given the labels of %d of these images, which flatters its accuracy.", taught)
        predictions = predict(stored.classifier, stored.views(domain.paths, domain.scale))
        result = score(predictions, labels, card.classes.true_names, card.calibration)
        assert result is not None
        return result

    def explain(self, data: Images, *, out: str | Path | None = None) -> list[Explanation]:
        """For each image: its `label`, `score` and `evidence`, with the other fields of explanations.json.

        Args:
            out: Also write index.html and explanations.json in this folder.

        Example:
            run.explain("mug.jpg")[0].save("why.pdf")
        """
        domain = self._stored.read(data)
        if out is None:
            return self._stored.explain(domain)
        output = checked_output(Path(out), [domain.origin, *domain.paths, *self._stored.inputs()])
        sheet = explained_sheet(self._stored, domain)
        write_explanations(sheet, Path(out), output)
        return [case.explanation for case in sheet.cases if case.explanation]


def load(
    run: str | Path,
    *,
    device: str = "auto",
    data_root: str | Path | None = None,
    skip_bad: bool = False,
    path_column: str | None = None,
    label_column: str | None = None,
    pixel_range: tuple[float, float] | None = None,
    backbone: nn.Module | None = None,
) -> Run:
    """Open a run's folder. It needs neither the training data nor a download, and no code in it is executed.

    Args:
        run: The folder.
        device: auto, cpu, cuda, cuda:N or mps.
        data_root: Where the files of image lists lie, if not where the lists say.
        skip_bad: Leave out images that cannot be read, with a warning.
        path_column: A table's column of image paths.
        label_column: A table's column of classes.
        pixel_range: Black and white in deep images. By default, as in the run's target.
        backbone: For a run that was trained on a module of your own, one like it. Its weights do not matter.

    Example:
        run = tcpl_plugin.load("run")
        scores = run.model(run.transform("mug.jpg")[None])
    """
    reading = {"path_column": path_column, "label_column": label_column, "pixel_range": pixel_range}
    return Run(StoredRun(run, device, data_root, skip_bad, backbone, **reading))


def write_predictions(predictions: list[Prediction], file: Path, output: Output) -> None:
    rows = [(str(item.path), item.label, round(item.confidence, 6), str(item.rejected).lower()) for item in predictions]
    output.write_csv(file, ["path", "label", "confidence", "rejected"], rows)
