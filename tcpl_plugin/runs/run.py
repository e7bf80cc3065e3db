"""A finished run, opened for use."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from tcpl_plugin.data.domains import Data, Images
from tcpl_plugin.evaluation.predictions import predict, rejected
from tcpl_plugin.report.explanation import Explanation
from tcpl_plugin.runs.accepting import differs_from_target, least_confidence, read_sample
from tcpl_plugin.runs.cases import explain
from tcpl_plugin.runs.checking import check, recognised
from tcpl_plugin.runs.figure import SEARCHED_IMAGES, figure
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.outputs import Output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    path: Path
    label: str
    confidence: float
    """From 0 to 1. It ranks answers, and is not the probability of being right."""
    rejected: bool
    probabilities: dict[str, float] = field(default_factory=dict, repr=False, hash=False)
    """The head's softmax, with (unknown) if the run knows of other classes. It is not calibrated."""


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
        return card.preprocessing.scaled(card.scales["target"])

    def predict(
        self,
        data: Images,
        *,
        reject_below: float | None = None,
        reject_rate: float | None = None,
        least_accuracy: float | None = None,
        labels: Images | None = None,
    ) -> list[Prediction]:
        """For each image: its `path`, `label`, `confidence`, `probabilities` by class, and whether it is `rejected`.

        Logs a warning if the images, as a batch, differ from the target that the run adapted to.

        Args:
            reject_below: Reject those whose confidence is lower.
            reject_rate: Or reject this share, the least certain.
            least_accuracy: Or reject so that the accepted answers are at least this accurate, with 90% confidence.
            labels: For `least_accuracy`, a random labelled sample of such images, which the run was not trained on.

        Example:
            predictions = run.predict("week2", least_accuracy=0.95, labels="check.csv")
        """
        _check_rejection(reject_below, reject_rate, least_accuracy, labels)
        stored, names = self._stored, self._stored.card.classes.predicted_names
        sample = None if labels is None else read_sample(stored, labels)
        domain = stored.read(data)
        predictions = predict(*stored.encoded(domain))
        if sample is not None and least_accuracy is not None:
            reject_below = least_confidence(stored, least_accuracy, *sample, domain, predictions)
        if differs_from_target(stored, predictions):
            logger.warning(
                "These %d images differ from those that the run adapted to: check a sample, or adapt again.",
                len(domain),
            )
        marks = rejected(predictions.certainty, reject_rate or 0) | (predictions.confidence < (reject_below or 0))
        rows = zip(
            domain.paths, predictions.classes.tolist(), predictions.confidence.tolist(), marks.tolist(), strict=True
        )
        return [
            Prediction(Path(path), names[label], confidence, mark, dict(zip(names, softmax.tolist(), strict=False)))
            for (path, label, confidence, mark), softmax in zip(rows, predictions.probabilities, strict=True)
        ]

    def evaluate(self, data: Images) -> dict[str, Any]:
        """What the labels of `data` say: `accuracy` and the rejection curve in percent, and the `verdict` and `gain`.

        Images that were trained on are left out. `accuracy` is None for a file of `suggest` that is not `--random`.
        `gain` is None unless the images are the run's target's or its test's, of which it has the baseline's answers.
        """
        stored = self._stored
        domain = recognised(self._stored, self._stored.read(data))
        labels = stored.card.classes.required_labels(domain).numpy()
        scores, verdict, notes = check(
            stored.target_record, stored.card, domain, labels, predict(*stored.encoded(domain))
        )
        for note in notes:
            logger.warning("%s", note)
        return verdict | (scores or {"accuracy": None})

    def explain(self, data: Images, *, out: str | Path | None = None, why_not: Sequence[str] = ()) -> list[Explanation]:
        """For each image: its `label`, `score` and `evidence`, with the other fields of explanations.json.

        Args:
            out: Also write index.html and explanations.json in this folder.
            why_not: Classes whose score and evidence to give too, in each explanation's `rivals`.

        Example:
            run.explain("mug.jpg")[0].save("why.pdf")
        """
        return explain(self._stored, data, out=out, why_not=why_not)

    def figure(
        self,
        classes: Sequence[str] = (),
        *,
        out: str | Path | None = None,
        source: Data | None = None,
        target: Data | None = None,
        sample: int = SEARCHED_IMAGES,
    ) -> "Figure":
        """A Matplotlib figure of the prototypes, slots or examples, beside the images that match them.

        Args:
            classes: Which to draw. By default, as many of the first as fit a page.
            out: Also write it to this .pdf, .png or .svg file.
            source: The run's source, if it has moved. Only prototypes need it.
            target: Images in place of the run's target.
            sample: The most images of each domain to search, drawn at random.

        Example:
            run.figure(["mug", "bike"]).savefig("prototypes.pdf")
        """
        return figure(self._stored, classes, out=out, source=source, target=target, sample=sample)


def _check_rejection(below: float | None, rate: float | None, accuracy: float | None, labels: Images | None) -> None:
    if sum(choice is not None for choice in (below, rate, accuracy)) > 1:
        raise TcplError("Reject in one way only: by a threshold, by a rate or by a least accuracy.")
    if not 0 <= (below or rate or 0) <= 1:
        raise TcplError("A rejection threshold or rate lies between 0 and 1, such as 0.2.")
    if accuracy is not None and not 0 < accuracy < 1:
        raise TcplError("--least-accuracy lies above 0 and below 1, such as 0.95.")
    if (accuracy is None) != (labels is None):
        raise TcplError("--least-accuracy and --labels go together: a random labelled sample backs the promise.")


def load(
    run: str | Path,
    *,
    device: str = "auto",
    data_root: str | Path | None = None,
    skip_bad: bool = False,
    path_column: str | None = None,
    label_column: str | None = None,
    class_level: int | None = None,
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
        class_level: The level of sub-folders that holds the classes, where several could.
        pixel_range: Black and white in deep images. By default, as in the run's target.
        backbone: For a run that was trained on a module of your own, one like it. Its weights do not matter.

    Example:
        run = tcpl_plugin.load("run")
        scores = run.model(run.transform("mug.jpg")[None])
    """
    reading = {"path_column": path_column, "label_column": label_column, "class_level": class_level}
    return Run(StoredRun(run, device, data_root, skip_bad, backbone, pixel_range=pixel_range, **reading))


def write_predictions(predictions: list[Prediction], file: Path, output: Output) -> None:
    rows = [(str(item.path), item.label, round(item.confidence, 6), str(item.rejected).lower()) for item in predictions]
    output.write_csv(file, ["path", "label", "confidence", "rejected"], rows)
