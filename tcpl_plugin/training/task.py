"""The data of a run, read and checked before any training."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.classes import UNKNOWN, Classes
from tcpl_plugin.data.columns import Columns
from tcpl_plugin.data.datasets import pieces
from tcpl_plugin.data.domains import Domain, Images, read_domain
from tcpl_plugin.data.scaling import NO_SCALE, Scale
from tcpl_plugin.training.given_labels import Labels, digests_in, labelled_images, merged_labels, without_unknown
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.files import digest_of
from tcpl_plugin.utils.sampling import UNSET

logger = logging.getLogger(__name__)

ROLES = ("source", "target", "test", "labels")
DIGEST_LENGTH = 16
"""Of the start of a digest, by which a run remembers an image."""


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
        return torch.cat([~is_pruned(part, self.pruned) for part in [*self.taught, self.target]])

    @property
    def has_source(self) -> bool:
        return self.originals is None

    @property
    def taught(self) -> list[Domain]:
        """The images that `labels` are of."""
        return [domain for domain in (self.source, self.labelled) if domain]

    @property
    def pictures(self) -> list[list[tuple[Path, Scale]]]:
        """The labelled images and the target's, as a head counts them."""
        return [[(path, part.scale) for part in side for path in part.paths] for side in (self.taught, [self.target])]

    @property
    def files(self) -> list[Path]:
        return [path for part in [*self.taught, self.target, *(self.test or ())[:1]] for path in part.paths]

    @property
    def scales(self) -> dict[str, Scale]:
        return {"source": self.source.scale, "target": self.target.scale}

    def identity(self) -> dict[str, str]:
        """All that training sees of the data, in few words."""
        source, target = digest_of([self.source.digests, self.source.names]), digest_of(self.target.digests)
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
        classes = Classes.of_source(source := read("source"))
        classes = parent.classes.with_new(classes.names, source.origin) if parent else classes
        task = Task(classes, source, source, classes.labels(source), torch.empty(0))
        if parent is not None:
            task = replace(task, trained_on=parent.trained_on, earlier_source=parent.earlier_source)
            task = _without_pruned(task, parent.pruned)
    task = replace(task, target=(target := _apart_from(task.source, read("target"), config.skip_bad)))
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
    if not (given := merged_labels(earlier, parts, task.classes, task.target)):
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
    if lost := len(set(task.trained_on) - {key[:DIGEST_LENGTH] for key in task.labels_given}):
        logger.warning(
            "It goes on without %d of the earlier run's labels. To keep them, add their file to --labels.", lost
        )
    if any(label.name == UNKNOWN for label in task.labels_given.values()) and not config.unknown:
        logger.warning("Some labels are %s, but no answer will be unless you add --unknown on.", UNKNOWN)
    names = task.classes.names
    if task.has_source and (untaught := set(names) - {names[label] for label in task.labels.tolist()}):
        logger.warning("No image is labelled with these classes, so they will be lost:%s", bulleted(sorted(untaught)))


def _unseen(task: Task, domain: Domain, truth: Tensor) -> Tensor:
    """The labels that may score a run: not those of images that it trains on with their labels."""
    seen = set(task.trained_on)
    if task.given_images is not None and domain is not task.target:
        seen |= {key[:DIGEST_LENGTH] for key in digests_in(domain, task.given_images)}
    if not (in_source := set(task.source.digests)).issuperset(domain.digests):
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
