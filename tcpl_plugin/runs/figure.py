"""Working out what `tcpl figure` shows."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from PIL import Image
from torch import Tensor

from tcpl_plugin.data.domains import Data, Domain
from tcpl_plugin.data.images import Box, in_pixels, open_image
from tcpl_plugin.data.scaling import NO_SCALE, Scale
from tcpl_plugin.nn.memory import MemoryHead
from tcpl_plugin.nn.prototypes import PrototypeHead
from tcpl_plugin.report.explanation import Panel, Plate, Row
from tcpl_plugin.runs.cases import explainer_of
from tcpl_plugin.runs.explain import WHOLE_INPUT, citations
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.passes import collect
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.outputs import Output
from tcpl_plugin.utils.sampling import UNSET

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SEARCHED_IMAGES = 5000
MATCHES = 3
ROWS_A_PAGE = 9
MOST_ROWS = 150
"""More would pass the largest image that Matplotlib can draw."""
PANEL_PIXELS = 224
FORMATS = (".pdf", ".png", ".svg")


def figure(
    run: StoredRun,
    classes: str | Sequence[str] = (),
    *,
    out: str | Path | None = None,
    source: Data | None = None,
    target: Data | None = None,
    sample: int = SEARCHED_IMAGES,
) -> "Figure":
    """Draw the evidence of `classes` beside its matches, and with `out` write it there."""
    from tcpl_plugin.report.plate import draw_plate, save_plate  # Matplotlib is slow to load

    if sample < 1:
        raise TcplError("--sample must be 1 or more.")
    if out is not None and Path(out).suffix.lower() not in FORMATS:
        raise TcplError(f"{out} must end in .pdf, .png or .svg, which chooses the figure's format.")
    matches = _Matches(run, [classes] if isinstance(classes, str) else classes)
    has_prototypes = isinstance(run.head, PrototypeHead)
    given = {"source": source, "target": target} if has_prototypes else {"target": target}
    domains = [run.training_domain(role, moved_to) for role, moved_to in given.items()]
    output = Output("figure", [*run.inputs(), *(path for domain in domains for path in domain.paths)])
    if out is not None:
        output.check(Path(out))
    samples = [domain.subset(range(min(sample, len(domain)))) for domain in domains]  # their order is random
    if has_prototypes:
        plate = matches.of_prototypes(*samples)
    elif isinstance(run.head, MemoryHead):
        plate = matches.of_slots(run.head, *samples)
    else:
        plate = matches.of_examples(*samples)
    drawn = draw_plate(plate)
    if out is not None:
        with output.writing(Path(out)) as partial:
            save_plate(drawn, partial)
    return drawn


class _Matches:
    def __init__(self, run: StoredRun, classes: Sequence[str]) -> None:
        self.run = run
        self.explainer = explainer_of(run)
        self.in_use = run.units_in_use()
        rows_a_class = self.in_use.shape[1] if isinstance(run.head, PrototypeHead) else 1
        with_evidence = self.in_use.any(1).nonzero()[:, 0].tolist()
        asked = list(dict.fromkeys(self.explainer.numbers(classes)))
        for label in asked:
            if label not in with_evidence:
                raise TcplError(f"The class '{self.explainer.names[label]}' has no evidence to draw.")
        self.labels = asked or with_evidence[: max(1, ROWS_A_PAGE // rows_a_class)]
        if len(self.labels) > 1 and len(self.labels) * rows_a_class > MOST_ROWS:
            raise TcplError(f"That figure would have more than {MOST_ROWS} rows. Choose fewer classes.")

    def of_prototypes(self, source: Domain, target: Domain) -> Plate:
        """A row for each prototype. Every image competes, whatever its class, with its one nearest patch."""
        searches = [(_Searched(self.run, domain), self._nearest_patches(domain)) for domain in (source, target)]
        rows: dict[str, list[Row]] = {}
        for position, label in enumerate(self.labels):
            for unit in self.in_use[label].nonzero()[:, 0].tolist():
                row = [[self._unit(label, unit, f"no. {unit}")]]
                for searched, (all_similarities, all_boxes) in searches:
                    similarity, boxes = all_similarities[:, position, unit], all_boxes[:, position, unit]
                    nearest = _highest(similarity, self._other_images(searched.domain, label, unit))
                    row.append([searched.panel(n, label, f"{similarity[n]:.2f}", boxes[n]) for n in nearest])
                rows.setdefault(self.explainer.names[label], []).append(row)
        kind = "patches" if self.explainer.has_grid else "images"
        return Plate([("Prototype", 1), (f"Nearest source {kind}", MATCHES), (f"Nearest target {kind}", MATCHES)], rows)

    def of_slots(self, head: MemoryHead, target: Domain) -> Plate:
        """A row for each class. A slot of low value may have no readers, so the nearest other images fill its row."""

        def measure(encoded: Features) -> list[Tensor]:
            answers = head.scores(head(encoded)).argmax(1)
            similarities = head.bank.similarities(head.features(encoded))
            return [answers, head.evidence(encoded, answers).units, similarities[:, self.labels]]

        answers, read, similarities = collect("matching", *self.run.encoded(target), measure)
        searched, rows = _Searched(self.run, target), {}
        for position, label in enumerate(self.labels):
            values, row = head.bank.values[label].tolist(), []
            # Of equal values, the slot that is read most comes first and the one that is read least comes last.
            slots = sorted(self._by_citations(label, read[answers == label]), key=values.__getitem__, reverse=True)
            for slot in (slots[0], slots[-1]):
                similarity = similarities[:, position, slot]
                reads = (answers == label) & (read == slot).any(1)
                nearest = [*_highest(similarity, reads), *_highest(similarity, ~reads)][:MATCHES]
                captions = {n: f"{similarity[n]:.2f}, {'read' if reads[n] else 'not read'}" for n in nearest}
                row.append([self._unit(label, slot, f"value {values[slot]:.3f}")])
                row.append([searched.panel(n, label, caption) for n, caption in captions.items()])
            rows[self.explainer.names[label]] = [row]
        matches = "Target images, readers first", MATCHES
        return Plate([("Most value", 1), matches, ("Least value", 1), matches], rows)

    def of_examples(self, target: Domain) -> Plate:
        """A row for each class: its two most cited examples, each beside the nearest of the images that cite it."""
        answers, cited = citations(*self.run.encoded(target))
        searched, rows = _Searched(self.run, target), {}
        for label in self.labels:
            row: Row = [[], [], [], []]
            for rank, unit in enumerate(self._by_citations(label, cited.units[answers == label])[:2]):
                cites = (answers == label) & (cited.units == unit).any(1)
                similarity = (cited.similarity * (cited.units == unit)).sum(1)
                nearest = _highest(similarity, cites)
                row[2 * rank] = [self._unit(label, unit, f"cited {int(cites.sum()):,}×")]
                row[2 * rank + 1] = [searched.panel(n, label, f"{similarity[n]:.2f}") for n in nearest]
            rows[self.explainer.names[label]] = [row]
        matches = "Target images that cite it", MATCHES
        return Plate([("Most cited", 1), matches, ("Second", 1), matches], rows)

    def _by_citations(self, label: int, cited: Tensor) -> list[int]:
        """The class's units in use, the most often `cited` first."""
        counts = torch.bincount(cited[cited != UNSET], minlength=self.in_use.shape[1])
        units = self.in_use[label].nonzero()[:, 0]
        return units[counts[units].argsort(descending=True, stable=True)].tolist()

    def _nearest_patches(self, domain: Domain) -> list[Tensor]:
        """Each image's best similarity (N, classes, M) to each prototype, and that patch's box (N, classes, M, 4)."""
        head = self.run.head
        assert isinstance(head, PrototypeHead)

        def measure(encoded: Features) -> list[Tensor]:
            by_patch, boxes = head.patch_similarities(encoded)
            similarity, patches = by_patch[:, :, self.labels].max(1)
            return [similarity, boxes[patches]]

        return collect("matching", *self.run.encoded(domain), measure)

    def _other_images(self, domain: Domain, label: int, unit: int) -> Tensor:
        """Marks all of `domain` but the image that the prototype was taken from."""
        key = self.explainer.origins.key(label, unit)
        digest, path = self.run.store.digest(*key), self.run.store.original(*key)
        is_other = [domain.digests[row] != digest and domain.paths[row] != path for row in range(len(domain))]
        return torch.tensor(is_other)

    def _unit(self, label: int, unit: int, caption: str) -> Panel:
        picture = self.explainer.picture(label, unit)
        boxes = self.explainer.origins.boxes
        caption = caption if picture.labelled else f"{caption}, a guess"
        box = None if boxes is None else _marked(boxes[label, unit])
        return Panel(_as_seen(self.run, picture.file, NO_SCALE), caption, box)


class _Searched:
    """A domain in which matches are looked for."""

    def __init__(self, run: StoredRun, domain: Domain) -> None:
        self.run, self.domain = run, domain
        self.truth = [UNSET] * len(domain)
        with suppress(TcplError):  # labels that the run does not know
            self.truth = run.card.classes.labels(domain).tolist()

    def panel(self, row: int, label: int, caption: str, box: Tensor | None = None) -> Panel:
        other_class = "" if self.truth[row] in (label, UNSET) else self.run.card.classes.true_names[self.truth[row]]
        image = _as_seen(self.run, self.domain.paths[row], self.domain.scale)
        return Panel(image, caption, _marked(box), other_class)


def _highest(similarity: Tensor, among: Tensor) -> list[int]:
    """The few most similar of the rows that `among` marks."""
    rows = among.nonzero()[:, 0]
    return rows[similarity[rows].argsort(descending=True, stable=True)[:MATCHES]].tolist()


def _as_seen(run: StoredRun, file: Path, scale: Scale) -> Image.Image:
    image = open_image(file, scale)
    seen = in_pixels(run.card.preprocessing.seen(image.size), *image.size)
    return image.crop(seen).resize((PANEL_PIXELS, PANEL_PIXELS), Image.Resampling.LANCZOS)


def _marked(box: Tensor | None) -> Box | None:
    """A box around everything marks nothing."""
    if box is None:
        return None
    left, top, right, bottom = box.tolist()
    return None if (left, top, right, bottom) == WHOLE_INPUT else (left, top, right, bottom)
