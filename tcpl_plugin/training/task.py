"""The data of a run, read and checked before any training, with the labels that its user has given."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.classes import UNKNOWN, Classes
from tcpl_plugin.data.datasets import pieces
from tcpl_plugin.data.decoding import Item
from tcpl_plugin.data.domains import Domain, Images, read_domain
from tcpl_plugin.data.images import open_image
from tcpl_plugin.data.scaling import NO_SCALE, Scale
from tcpl_plugin.data.tables import Columns
from tcpl_plugin.utils.errors import TcplError, bulleted, damaged
from tcpl_plugin.utils.files import digest_of
from tcpl_plugin.utils.sampling import UNSET

logger = logging.getLogger(__name__)

ROLES = ("source", "target", "test", "labels")
DIGEST_LENGTH = 16
"""Of the start of a digest, by which a run remembers an image."""


@dataclass(frozen=True)
class Label:
    name: str
    round: int
    """The training that was first given it, counted from 1."""
    path: Path
    """Where the image lay then."""
    copy: Path | None = None
    """A run's small copy of the image, for when it is no longer there."""
    drawn: str = ""
    """How the image was picked, if its file said so."""


Labels = Mapping[str, Label]
"""By the digest of the image's content."""


def merged_labels(earlier: Labels, parts: Sequence[Domain], classes: Classes, target: Domain) -> dict[str, Label]:
    """Each labelled image once, in content order. A later part corrects an earlier one."""
    labels = dict(earlier)
    this_round = 1 + max((label.round for label in earlier.values()), default=0)
    for part in parts:
        rows = _labelled_rows(part, classes, target)
        new = {key: row for key, row in rows.items() if key not in labels or labels[key].name != row[1]}
        changed = [str(path) for key, (path, *_) in new.items() if key in labels]
        if changed:
            logger.warning("%s changes the earlier labels of these images:%s", part.origin, bulleted(changed))
        labels |= {key: Label(name, this_round, path, drawn=drawn) for key, (path, name, drawn) in new.items()}
    return dict(sorted(labels.items()))


def labelled_images(labels: Labels, target: Domain, parts: Sequence[Domain]) -> Domain:
    """One image for each label, in their order: wherever its content is now, or else a run's copy."""
    at_hand = {key: path for part in [*parts, target] for key, path in zip(part.digests, part.paths, strict=True)}
    found = [(at_hand[key], key) if key in at_hand else _elsewhere(key, label) for key, label in labels.items()]
    return Domain(
        (parts or [target])[-1].origin,
        [path for path, _ in found],
        [label.name for label in labels.values()],
        digests=[digest for _, digest in found],
        scale=next((part.scale for part in [target, *parts] if part.scale != NO_SCALE), NO_SCALE),
    )


def without_unknown(labelled: Domain) -> Domain:
    return labelled.subset([row for row, name in enumerate(labelled.names) if name != UNKNOWN])


def digests_in(domain: Domain, part: Domain) -> list[str]:
    """The digests of `part`'s images as `domain` has them. A file and its pixels in memory have different ones."""
    if isinstance(part.paths[0], Item) == isinstance(domain.paths[0], Item):
        return part.digests
    known = {str(path): key for path, key in zip(domain.paths, domain.digests, strict=True) if path.is_absolute()}
    if all(str(path) in known for path in part.paths):
        return [known[str(path)] for path in part.paths]
    by_pixels = {_pixel_digest(path, domain.scale): key for path, key in zip(domain.paths, domain.digests, strict=True)}
    return [
        known.get(str(path)) or by_pixels.get(_pixel_digest(path, domain.scale), key)
        for path, key in zip(part.paths, part.digests, strict=True)
    ]


def _pixel_digest(path: Path, scale: Scale) -> bytes:
    return hashlib.sha256(open_image(path, scale).tobytes()).digest()


def _elsewhere(key: str, label: Label) -> tuple[Path, str]:
    if isinstance(label.path, Item) or (label.path.is_file() and _file_digest(label.path) == key):
        return label.path, key
    if label.copy is None or not label.copy.is_file():
        raise damaged(label.copy or label.path)
    return label.copy, _file_digest(label.copy)


def _file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _labelled_rows(part: Domain, classes: Classes, target: Domain) -> dict[str, tuple[Path, str, str]]:
    part = replace(part, names=classes.given_names(part))
    part = part.subset([row for row, name in enumerate(part.names) if name])
    rows: dict[str, tuple[Path, str, str]] = {}
    twice = []
    columns = digests_in(target, part), part.paths, map(str, part.names), part.drawn or [""] * len(part)
    for digest, path, name, drawn in zip(*columns, strict=True):
        if rows.setdefault(digest, (path, name, drawn))[1] != name:
            twice.append(str(path))
    if twice:
        raise TcplError(f"--labels gives these images two classes. Keep one:{bulleted(twice)}")
    return rows


@dataclass(frozen=True)
class Task:
    """Two domains in content order. `target_labels` and `test` score a finished run: no trainer is given them."""

    classes: Classes
    source: Domain
    target: Domain
    labels: Tensor
    """Of the source, and after them of `labelled`."""
    target_labels: Tensor
    test: tuple[Domain, Tensor] | None = None
    labels_given: Labels = field(default_factory=dict)
    """Of --labels, and of the earlier rounds."""
    given_images: Domain | None = None
    """One for each of those."""
    given: Tensor | None = None
    """The label that --labels gives each target image, or UNSET."""
    originals: dict[Path, Path] | None = None
    """Where the source's images came from, if they are only another run's copies."""
    labelled_target: Sequence[int] = ()
    """Which of the labelled images are of the target's domain."""
    trained_on: Sequence[str] = ()
    """Short digests of the images whose labels this run or an earlier one was given."""
    earlier_source: Sequence[str] = ()
    """Short digests of the source images of the runs that this one goes on from."""
    pruned: Sequence[str] = ()
    """Short digests or paths of images that must not become evidence."""
    pruned_from_source: int = 0
    """How many of the source's images were left out for that reason."""

    @property
    def labelled(self) -> Domain | None:
        """The user's labelled images, other than those called (unknown)."""
        return None if self.given_images is None else without_unknown(self.given_images)

    @property
    def citable(self) -> Tensor:
        """Marks the images that were not pruned: the labelled ones, and after them the target's."""
        return torch.cat([~is_pruned(part, self.pruned) for part in [*self.labelled_domains, self.target]])

    @property
    def has_source(self) -> bool:
        return self.originals is None

    @property
    def labelled_domains(self) -> list[Domain]:
        """The images that `labels` are of."""
        return [domain for domain in (self.source, self.labelled) if domain]

    @property
    def pictures(self) -> list[list[tuple[Path, Scale]]]:
        """The labelled images and the target's, as a head counts them."""
        return [
            [(path, part.scale) for part in side for path in part.paths]
            for side in (self.labelled_domains, [self.target])
        ]

    @property
    def files(self) -> list[Path]:
        return [path for part in [*self.labelled_domains, self.target, *(self.test or ())[:1]] for path in part.paths]

    @property
    def scales(self) -> dict[str, Scale]:
        return {"source": self.source.scale, "target": self.target.scale}

    def identity(self) -> dict[str, str]:
        """All that training sees of the data, in few words."""
        source = digest_of([self.source.digests, self.source.names])
        target = digest_of(self.target.digests)
        named = {key: label.name for key, label in self.labels_given.items() if label.name != UNKNOWN}
        return {
            "the source": f"{len(self.source)} images ({source[:8]})",
            "the target": f"{len(self.target)} images ({target[:8]})",
            "the labels": digest_of([list(named), list(named.values())])[:8] if named else "none",
            "the pixel ranges": " and ".join(map(str, self.scales.values())),
        }

    def class_counts(self) -> list[tuple[str, int, int]]:
        """Each class with its images in the source and in the target."""
        names = dict(enumerate(self.classes.true_names)) | {UNSET: "(no label)"}
        counts = [
            (name, int((self.labels == c).sum()), int((self.target_labels == c).sum())) for c, name in names.items()
        ]
        return [row for row in counts if any(row[1:])]


def is_pruned(domain: Domain, pruned: Sequence[str]) -> Tensor:
    """Marks the images that `pruned` names, by short digest or by path."""
    names = set(pruned)
    images = zip(domain.digests, domain.paths, strict=True)
    return torch.tensor([key[:DIGEST_LENGTH] in names or str(path) in names for key, path in images], dtype=torch.bool)


def read_role(
    config: Config, role: str, data: Images = None, known_scales: Sequence[Scale] = (), may_measure: bool = False
) -> Domain:
    """The "source", "target", "test" or "labels" of a configuration, or `data` in its place."""
    is_source = role == "source"
    # The flags serve both domains, and a target's table often has no labels.
    columns = Columns(config.path_column, config.label_column, is_source, config.class_level)
    pixel_range = config.pixel_range if is_source else config.target_pixel_range or config.pixel_range
    data = getattr(config, role) if data is None else data
    how: dict[str, Any] = {"is_source": is_source, "name": role, "may_measure": may_measure}
    return read_domain(data, config.data_root, config.skip_bad, columns, pixel_range, known_scales, **how)


def read_task(config: Config, parent: Task | None = None, earlier: Labels | None = None, **objects: Images) -> Task:
    """Read and check all the images of a run.

    Args:
        config: Says where they lie, and how to read them.
        parent: What the run that --from names holds of its own task. It stands in for a source that is not given.
        earlier: The labels that stored runs hold.
        **objects: Images that take the place of the configuration's, by their roles.
    """
    data = {role: objects.get(role, getattr(config, role)) for role in ROLES}
    if (data["source"] is None and parent is None) or data["target"] is None:
        raise TcplError("Give the labelled images with --source and the images to adapt to with --target.")

    def read(role: str) -> Domain:
        scales = [parent.scales[role], *parent.scales.values()] if parent else []
        return read_role(config, role, data[role], scales, may_measure=True).in_content_order()

    if parent is not None and data["source"] is None:
        task = parent
    else:
        source = read("source")
        classes = Classes.of_source(source)
        classes = parent.classes.with_new(classes.names, source.origin) if parent else classes
        task = Task(classes, source, source, classes.labels(source), torch.empty(0))
        if parent is not None:
            task = replace(task, trained_on=parent.trained_on, earlier_source=parent.earlier_source)
            task = _without_pruned(task, parent.pruned)
    target = _apart_from(task.source, read("target"), config.skip_bad)
    task = replace(task, target=target)
    new = [] if data["labels"] is None else pieces(data["labels"])
    task = _with_labels(task, earlier or {}, [read_role(config, "labels", piece, [target.scale]) for piece in new])
    _warn_of_labels(task, config)
    if data["test"] is not None:
        test = read_role(config, "test", data["test"], [target.scale], may_measure=target.scale == NO_SCALE)
        task = replace(task, test=(test, _unseen(task, test, task.classes.required_labels(test))))
    return replace(task, target_labels=_unseen(task, target, task.classes.labels(target)))


def _without_pruned(task: Task, pruned: Sequence[str]) -> Task:
    """A pruned image is no part of the source, so neither training nor the labeler nor the report meets it."""
    kept = (~is_pruned(task.source, pruned)).nonzero()[:, 0]
    if not len(kept):
        raise TcplError(f"Every image of {task.source.origin} was pruned from the earlier run. Give another --source.")
    count = len(task.source) - len(kept)
    source = task.source.subset(kept.tolist())
    return replace(task, source=source, labels=task.labels[kept], pruned=pruned, pruned_from_source=count)


def _positions(names: Sequence[str | None], classes: Classes) -> Tensor:
    position_of = {name: position for position, name in enumerate(classes.predicted_names)}
    return torch.tensor([position_of[name] if name else UNSET for name in names], dtype=torch.long)


def _with_labels(task: Task, earlier: Labels, parts: list[Domain]) -> Task:
    given = merged_labels(earlier, parts, task.classes, task.target)
    if not given:
        return task
    images = labelled_images(given, task.target, parts)
    classes = task.classes.with_new(images.names, images.origin)
    labels = torch.cat([task.labels, _positions(without_unknown(images).names, classes)])
    return replace(
        task,
        classes=classes,
        labels=labels,
        labels_given=given,
        given_images=images,
        given=_positions([given[key].name if key in given else None for key in task.target.digests], classes),
        labelled_target=[*task.labelled_target, *range(len(task.labels), len(labels))],
        trained_on=sorted({*task.trained_on, *(key[:DIGEST_LENGTH] for key in given)}),
    )


def _warn_of_labels(task: Task, config: Config) -> None:
    lost = len(set(task.trained_on) - {key[:DIGEST_LENGTH] for key in task.labels_given})
    if lost:
        logger.warning(
            "It goes on without %d of the earlier run's labels. To keep them, add their file to --labels.", lost
        )
    if any(label.name == UNKNOWN for label in task.labels_given.values()) and not config.unknown:
        logger.warning("Some labels are %s, but no answer will be unless you add --unknown on.", UNKNOWN)
    names = task.classes.names
    unlabelled = set(names) - {names[label] for label in task.labels.tolist()}
    if task.has_source and unlabelled:
        logger.warning("No image is labelled with these classes, so they will be lost:%s", bulleted(sorted(unlabelled)))


def _unseen(task: Task, domain: Domain, truth: Tensor) -> Tensor:
    """The labels that may score a run: not those of images that it trains on with their labels."""
    seen = set(task.trained_on)
    if task.given_images is not None and domain is not task.target:
        seen |= {key[:DIGEST_LENGTH] for key in digests_in(domain, task.given_images)}
    in_source = set(task.source.digests)
    if not in_source.issuperset(domain.digests):
        seen |= {key[:DIGEST_LENGTH] for key in in_source}
    return truth.masked_fill(torch.tensor([key[:DIGEST_LENGTH] in seen for key in domain.digests]), UNSET)


def _apart_from(source: Domain, target: Domain, skip: bool) -> Domain:
    in_source = set(source.digests)
    own = [index for index, digest in enumerate(target.digests) if digest not in in_source]
    shared = sorted(str(path) for path, digest in zip(target.paths, target.digests, strict=True) if digest in in_source)
    if shared and not own:
        logger.warning("Every target image is in the source too, so its accuracy is that of the training images.")
    elif shared:
        left_out = "skipped" if skip else "left out of its accuracy"
        logger.warning("These target images are in the source too, and are %s:%s", left_out, bulleted(shared))
    return target.subset(own) if skip and own and shared else target
