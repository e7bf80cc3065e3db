"""A finished run, opened for use."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tcpl_plugin.data.augment import AugmentOptions
from tcpl_plugin.data.domains import Domain, read_domain
from tcpl_plugin.data.views import ImageViews
from tcpl_plugin.engine.devices import choose_device
from tcpl_plugin.engine.evidence_store import EvidenceStore
from tcpl_plugin.engine.model_file import load_model
from tcpl_plugin.engine.passes import batches
from tcpl_plugin.engine.run_folder import RunFolder
from tcpl_plugin.errors import TcplError
from tcpl_plugin.evaluation.accuracy import rejected
from tcpl_plugin.evaluation.answers import answer, score
from tcpl_plugin.files import write_text
from tcpl_plugin.report.explanation import Explanation
from tcpl_plugin.report.explanation_pages import check_destination, write_explanations
from tcpl_plugin.workflows.explain import Explainer

Data = str | Path | Sequence[str | Path]
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Prediction:
    path: Path
    label: str
    confidence: float
    rejected: bool


class StoredRun:
    """What the workflows need of a run's folder. Users get `Run`, which shows none of it."""

    def __init__(self, path: str | Path, device: str = "auto", data_root: str | Path | None = None) -> None:
        self.folder = RunFolder(Path(path).expanduser().absolute())
        if not self.folder.model.is_file():
            unfinished = self.folder.checkpoint.exists()
            mend = "Finish it with `tcpl train --resume`." if unfinished else "Give the --out folder of `tcpl train`."
            raise TcplError(f"{self.folder.path} is not a finished run: it has no {self.folder.model.name}. {mend}")
        self.device, self.data_root = choose_device(device), None if data_root is None else Path(data_root).absolute()
        self.classifier, self.card = load_model(self.folder.model, self.device)
        self.store = EvidenceStore(self.folder.evidence)

    def read(self, data: Data) -> Domain:
        if isinstance(data, str | Path):
            return read_domain(data, self.data_root)
        if not (domains := [read_domain(item, self.data_root) for item in data]):
            raise TcplError("No images were given.")
        paths, names = [p for d in domains for p in d.paths], [name for d in domains for name in d.names]
        return Domain(domains[0].origin, paths, names, {k: v for d in domains for k, v in d.numbers.items()})

    def views(self, paths: Sequence[Path]) -> ImageViews:
        return ImageViews(paths, self.card.preprocessing, AugmentOptions(), self.device, resident_bytes=0)

    def explainer(self) -> Explainer:
        self.classifier.head.require_evidence()
        return Explainer(self.classifier.head, self.card.classes.names, self.card.preprocessing, self.store)

    def explain(self, paths: Sequence[Path]) -> list[Explanation]:
        explainer, views, explanations = self.explainer(), self.views(paths), []
        for indices in batches("explaining", torch.arange(len(paths))):
            maps = self.classifier.backbone(views.clean(indices))
            explanations += explainer.explain([paths[index] for index in indices.tolist()], maps)
        return explanations


class Run:
    """A trained model. `data` is a folder, an image list, one image, or a sequence of these."""

    def __init__(self, stored: StoredRun) -> None:
        self._stored = stored

    @property
    def classes(self) -> list[str]:
        return list(self._stored.card.classes.names)

    def predict(
        self, data: Data, *, reject_below: float | None = None, reject_rate: float | None = None
    ) -> list[Prediction]:
        """Mark as rejected the answers whose confidence is under `reject_below`, or the least certain `reject_rate`."""
        if reject_below is not None and reject_rate is not None:
            raise TcplError("Reject by a threshold or by a rate, not both.")
        if not 0 <= (reject_below or reject_rate or 0) <= 1:
            raise TcplError("A rejection threshold or rate lies between 0 and 1, such as 0.2.")
        paths, names = self._stored.read(data).paths, self.classes
        answers = answer(self._stored.classifier, self._stored.views(paths))
        marks = rejected(answers.certainty, reject_rate or 0) | (answers.confidence < (reject_below or 0))
        rows = zip(paths, answers.classes.tolist(), answers.confidence.tolist(), marks.tolist(), strict=True)
        return [Prediction(path, names[label], confidence, mark) for path, label, confidence, mark in rows]

    def evaluate(self, data: Data) -> dict[str, Any]:
        """Accuracy and the accuracy-rejection curve, in percent, on the images that have a label."""
        stored, domain = self._stored, self._stored.read(data)
        labels = stored.card.classes.labels(domain).numpy()
        if labels.max() < 0:
            raise TcplError(f"No image in {domain.origin} has one of the run's classes. Use class folders or a list.")
        result = score(
            answer(stored.classifier, stored.views(domain.paths)), labels, self.classes, stored.card.calibration
        )
        assert result is not None
        return result

    def explain(self, data: Data, *, out: str | Path | None = None) -> list[Explanation]:
        """With `out`, also write index.html and explanations.json in that folder."""
        if out is not None:
            check_destination(Path(out))
        explanations = self._stored.explain(self._stored.read(data).paths)
        if out is not None:
            write_explanations(explanations, Path(out))
        return explanations


def load(run: str | Path, *, device: str = "auto", data_root: str | Path | None = None) -> Run:
    """Open a run's folder. It needs neither the training data nor a download, and no code in it is executed."""
    return Run(StoredRun(run, device, data_root))


def write_predictions(predictions: list[Prediction], file: Path) -> None:
    def as_text(cell: str) -> str:
        return f"'{cell}" if cell.startswith(FORMULA_STARTS) else cell

    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["path", "label", "confidence", "rejected"])
    for item in predictions:
        writer.writerow(
            [as_text(str(item.path)), as_text(item.label), f"{item.confidence:.6f}", str(item.rejected).lower()]
        )
    write_text(file, table.getvalue())
