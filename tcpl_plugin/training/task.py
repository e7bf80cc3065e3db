"""The data of a run, read and checked before any training."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.classes import UNKNOWN, Classes
from tcpl_plugin.data.columns import Columns
from tcpl_plugin.data.datasets import pieces
from tcpl_plugin.data.domains import Domain, Images, read_domain
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.data.scaling import Scale
from tcpl_plugin.runs.lineage import TargetRecord
from tcpl_plugin.training.given_labels import merged_labels, names_given
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.files import digest_of

logger = logging.getLogger(__name__)

ROLES = ("source", "target", "test", "labels")


@dataclass(frozen=True)
class Inheritance:
    """What an earlier run knows of the data."""

    classes: Classes
    source: Domain
    """Its copies of the labelled images behind its evidence."""
    originals: dict[Path, Path]
    scales: dict[str, Sequence[Scale]]
    record: TargetRecord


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
    labelled: Domain | None = None
    """The images of --labels, other than those called (unknown)."""
    given: Tensor | None = None
    """The label that --labels gives each target image, or UNSET."""
    originals: dict[Path, Path] | None = None
    """Where the source's images came from, if they are only another run's copies."""
    labelled_before: tuple[str, ...] = ()
    """As in the earlier run's `TargetRecord`."""

    @property
    def has_source(self) -> bool:
        return self.originals is None

    @property
    def taught(self) -> list[Domain]:
        return [domain for domain in (self.source, self.labelled) if domain]

    @property
    def pictures(self) -> list[list[tuple[Path, Scale]]]:
        """The labelled images and the target's, as a head counts them."""
        return [[(path, part.scale) for part in side for path in part.paths] for side in (self.taught, [self.target])]

    @property
    def files(self) -> list[Path]:
        return [
            *(path for part in self.taught for path in part.paths),
            *self.target.paths,
            *(self.test[0].paths if self.test else []),
        ]

    @property
    def scales(self) -> dict[str, Scale]:
        return {"source": self.source.scale, "target": self.target.scale}

    def identity(self) -> dict[str, str]:
        """All that training sees of the data, in few words."""
        source, target = digest_of([self.source.digests, self.source.names]), digest_of(self.target.digests)
        return {
            "the source": f"{len(self.source)} images ({source[:8]})",
            "the target": f"{len(self.target)} images ({target[:8]})",
            "the labels": digest_of([self.labelled.digests, self.labelled.names])[:8] if self.labelled else "none",
            "the pixel ranges": " and ".join(map(str, self.scales.values())),
        }

    def class_counts(self) -> list[tuple[str, int, int]]:
        """Each class with its images in the source and in the target."""
        names = dict(enumerate(self.classes.true_names)) | {UNSET: "(no label)"}
        counts = [
            (name, int((self.labels == c).sum()), int((self.target_labels == c).sum())) for c, name in names.items()
        ]
        return [row for row in counts if any(row[1:])]


def read_role(config: Config, role: str, data: Images = None, known_scales: Sequence[Scale] = ()) -> Domain:
    """The "source", "target", "test" or "labels" of a configuration, or `data` in its place."""
    is_source = role == "source"
    # The flags serve both domains, and a target's table often has no labels.
    columns = Columns(config.path_column, config.label_column, required=is_source)
    pixel_range = config.pixel_range if is_source else config.target_pixel_range or config.pixel_range
    data, root = getattr(config, role) if data is None else data, config.data_root
    return read_domain(data, root, config.skip_bad, columns, pixel_range, known_scales, is_source=is_source, name=role)


def read_task(config: Config, inherited: Inheritance | None = None, **objects: Images) -> Task:
    """`objects` are data in memory, which a configuration cannot hold."""
    data = {role: objects.get(role, getattr(config, role)) for role in ROLES}
    if (data["source"] is None and inherited is None) or data["target"] is None:
        raise TcplError("Give the labelled images with --source and the images to adapt to with --target.")
    record = inherited.record if inherited else TargetRecord({}, [])

    def read(role: str) -> Domain:
        return read_role(config, role, data[role], inherited.scales[role] if inherited else ()).in_content_order()

    if inherited is not None and data["source"] is None:
        source, classes, originals = inherited.source, inherited.classes, inherited.originals
        labels = torch.tensor([classes.names.index(str(name)) for name in source.names], dtype=torch.long)
    else:
        source, originals = read("source"), None
        classes = Classes.of_source(source)
        classes = inherited.classes.with_new(classes.names, source.origin) if inherited else classes
        labels = classes.labels(source)
    target, given, labelled = _apart_from(source, read("target"), config.skip_bad), None, None
    if data["labels"] is not None:
        parts = [read_role(config, "labels", piece, [target.scale]) for piece in pieces(data["labels"])]
        given = merged_labels(parts, classes)
        classes = classes.with_new(given.names, given.origin)
        if UNKNOWN in given.names and not config.unknown:
            logger.warning("Some labels are %s, but no answer will be unless you add --unknown on.", UNKNOWN)
        labelled = given.subset([row for row, name in enumerate(given.names) if name != UNKNOWN])
        labels = torch.cat([labels, torch.tensor([classes.names.index(str(n)) for n in labelled.names]).long()])
    if originals is None and (untaught := set(classes.names) - {classes.names[c] for c in labels.tolist()}):
        logger.warning("No image is labelled with these classes, so they will be lost:%s", bulleted(sorted(untaught)))

    def given_and_held_out(domain: Domain, truth: Tensor) -> tuple[Tensor | None, Tensor]:
        truth = truth.masked_fill(torch.tensor(record.were_labelled(domain.digests)), UNSET)
        if given is None:
            return None, truth
        found = torch.tensor([classes.predicted_names.index(n) if n else UNSET for n in names_given(given, domain)])
        return found, truth.masked_fill(found != UNSET, UNSET)

    test = None
    if data["test"] is not None:
        domain = read_role(config, "test", data["test"], [target.scale])
        test = domain, given_and_held_out(domain, classes.required_labels(domain))[1]
    for_target, truth = given_and_held_out(target, classes.labels(target))
    return Task(classes, source, target, labels, truth, test, labelled, for_target, originals, tuple(record.labelled))


def _apart_from(source: Domain, target: Domain, skip: bool) -> Domain:
    in_source = set(source.digests)
    own = [index for index, digest in enumerate(target.digests) if digest not in in_source]
    shared = sorted(str(path) for path, digest in zip(target.paths, target.digests, strict=True) if digest in in_source)
    if not shared:
        return target
    if skip and own:
        logger.warning("These target images are in the source too, and are skipped:%s", bulleted(shared))
        return target.subset(own)
    logger.warning(
        "These target images are in the source too, which flatters the accuracy.%s%s",
        " Add --skip-bad to leave them out." if own else "",
        bulleted(shared),
    )
    return target
