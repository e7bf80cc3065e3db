"""The data of a run, read and checked before any training."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from tcpl_plugin.config import Config
from tcpl_plugin.data.classes import Classes
from tcpl_plugin.data.columns import Columns
from tcpl_plugin.data.domains import Domain, Images, read_domain
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.data.scaling import Scale
from tcpl_plugin.errors import TcplError, bulleted
from tcpl_plugin.files import digest_of

logger = logging.getLogger(__name__)

ROLES = ("source", "target", "test")


@dataclass(frozen=True)
class Task:
    """Two domains in content order. `target_labels` and `test` score a finished run: no trainer is given them."""

    classes: Classes
    source: Domain
    target: Domain
    labels: Tensor
    target_labels: Tensor
    test: tuple[Domain, Tensor] | None = None

    @property
    def files(self) -> list[Path]:
        return [*self.source.paths, *self.target.paths, *(self.test[0].paths if self.test else [])]

    @property
    def scales(self) -> dict[str, Scale]:
        return {"source": self.source.scale, "target": self.target.scale}

    def identity(self) -> dict[str, str]:
        """All that training sees of the data, in few words."""
        source, target = digest_of([self.source.digests, self.source.names]), digest_of(self.target.digests)
        return {
            "the source": f"{len(self.source)} images ({source[:8]})",
            "the target": f"{len(self.target)} images ({target[:8]})",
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
    """The "source", "target" or "test" of a configuration, or `data` in its place."""
    is_source = role == "source"
    # The flags serve both domains, and a target's table often has no labels.
    columns = Columns(config.path_column, config.label_column, required=is_source)
    pixel_range = config.pixel_range if is_source else config.target_pixel_range or config.pixel_range
    data, root = getattr(config, role) if data is None else data, config.data_root
    return read_domain(data, root, config.skip_bad, columns, pixel_range, known_scales, is_source=is_source, name=role)


def read_task(config: Config, **objects: Images) -> Task:
    """`objects` are the source, target or test where they are in memory, which a configuration cannot hold."""
    data = {role: objects.get(role, getattr(config, role)) for role in ROLES}
    if data["source"] is None or data["target"] is None:
        raise TcplError("Give the labelled images with --source and the images to adapt to with --target.")
    source, target = (read_role(config, role, data[role]).in_content_order() for role in ("source", "target"))
    classes, target, test = Classes.of_source(source), _apart_from(source, target, config.skip_bad), None
    if data["test"] is not None:
        domain = read_role(config, "test", data["test"], [target.scale])
        test = domain, classes.required_labels(domain)
    return Task(classes, source, target, classes.labels(source), classes.labels(target), test)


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
