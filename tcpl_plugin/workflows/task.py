"""The data of a run, read and checked before any training."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from tcpl_plugin.config import Config
from tcpl_plugin.data.classes import UNKNOWN, Classes
from tcpl_plugin.data.columns import Columns
from tcpl_plugin.data.domains import Domain, Images, read_domain
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.data.scaling import Scale
from tcpl_plugin.errors import TcplError, bulleted
from tcpl_plugin.files import digest_of

logger = logging.getLogger(__name__)

ROLES = ("source", "target", "test", "labels")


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


def read_task(config: Config, inherited: Task | None = None, **objects: Images) -> Task:
    """`objects` are data in memory, which a configuration cannot hold. `inherited` is what an earlier run gives."""
    data = {role: objects.get(role, getattr(config, role)) for role in ROLES}
    if (data["source"] is None and inherited is None) or data["target"] is None:
        raise TcplError("Give the labelled images with --source and the images to adapt to with --target.")
    if inherited is not None and data["source"] is None:
        source, classes, labels, originals = inherited.source, inherited.classes, inherited.labels, inherited.originals
    else:
        source, originals = read_role(config, "source", data["source"]).in_content_order(), None
        classes = Classes.of_source(source)
        classes = inherited.classes.with_new(classes.names, source.origin) if inherited else classes
        labels = classes.labels(source)
    target = _apart_from(source, read_role(config, "target", data["target"]).in_content_order(), config.skip_bad)
    given, labelled = dict[str, int](), None
    if data["labels"] is not None:
        labelled = _labelled_only(read_role(config, "labels", data["labels"], [target.scale]), classes)
        classes = classes.with_new(labelled.names, labelled.origin)
        given = {
            d: classes.predicted_names.index(str(name))
            for d, name in zip(labelled.digests, labelled.names, strict=True)
        }
        labelled = labelled.subset([row for row, name in enumerate(labelled.names) if name != UNKNOWN])
        labels = torch.cat([labels, torch.tensor([given[digest] for digest in labelled.digests], dtype=torch.long)])

    def held_out(domain: Domain, truth: Tensor) -> Tensor:
        return truth.masked_fill(torch.tensor([digest in given for digest in domain.digests]), UNSET)

    test = None
    if data["test"] is not None:
        domain = read_role(config, "test", data["test"], [target.scale])
        test = domain, held_out(domain, classes.required_labels(domain))
    for_target = torch.tensor([given.get(digest, UNSET) for digest in target.digests]) if given else None
    return Task(
        classes, source, target, labels, held_out(target, classes.labels(target)), test, labelled, for_target, originals
    )


def _labelled_only(domain: Domain, classes: Classes) -> Domain:
    """A number is the class of that name or that number, whatever folder its image lies in."""
    by_number = {number: name for name, number in classes.numbers.items()}
    by_number |= {int(name): name for name in classes.names if name.isdecimal()}
    names = [by_number.get(domain.numbers[name], name) if name in domain.numbers else name for name in domain.names]
    rows = {(digest, name): row for row, (digest, name) in enumerate(zip(domain.digests, names, strict=True)) if name}
    if not rows:
        raise TcplError(f"No image in {domain.origin} has a label. Fill in its `label` column, or leave out --labels.")
    row_of = {digest: row for (digest, _), row in rows.items()}
    if twice := [str(domain.paths[row]) for (digest, _), row in rows.items() if row_of[digest] != row]:
        raise TcplError(f"--labels gives these images two classes. Keep one:{bulleted(twice)}")
    return replace(domain, names=names).subset(list(row_of.values())).in_content_order()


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
