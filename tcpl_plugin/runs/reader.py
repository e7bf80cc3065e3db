"""A finished run's folder, opened for the commands that use it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tcpl_plugin.config.settings import LAYOUT_KEYS, Config, build_config, several
from tcpl_plugin.data.decoding import Item
from tcpl_plugin.data.domains import Data, Domain, Images, read_domain
from tcpl_plugin.data.scaling import NO_SCALE, Scale
from tcpl_plugin.data.tables import Columns
from tcpl_plugin.data.views import ImageViews, Views
from tcpl_plugin.nn.augment import AugmentOptions
from tcpl_plugin.nn.head import EvidenceHead, with_evidence
from tcpl_plugin.runs import settings
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.records import EvidenceStore, StoredLabels, TargetRecord, load_model
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.encoding import frozen_views
from tcpl_plugin.training.task import Labels, read_role
from tcpl_plugin.utils.devices import choose_device, keep_freed_memory
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.sampling import UNSET


class StoredRun:
    def __init__(
        self,
        path: str | Path,
        device: str = "auto",
        data_root: str | Path | None = None,
        skip_bad: bool = False,
        backbone: nn.Module | None = None,
        **reading: Any,
    ) -> None:
        """`reading` holds any of the settings `path_column`, `label_column`, `class_level` and `pixel_range`."""
        self._reading = build_config(reading).model_dump(include=set(reading), exclude_none=True)
        self.folder = RunFolder(Path(path).expanduser().absolute())
        self.skip_bad = skip_bad
        if not self.folder.model.is_file():
            unfinished = self.folder.checkpoint.exists()
            advice = "Finish it with `tcpl train --resume`." if unfinished else "Give the --out folder of `tcpl train`."
            raise TcplError(f"{self.folder.path} is not a finished run: it has no {self.folder.model.name}. {advice}")
        self.device = choose_device(device)
        self.data_root = None if data_root is None else Path(data_root).absolute()
        if self.device.type == "cpu":
            keep_freed_memory()
        self.classifier, self.card = load_model(self.folder.model, self.device, backbone)
        self.store = EvidenceStore(self.folder.evidence)

    @property
    def head(self) -> EvidenceHead:
        """For the work that needs evidence."""
        return with_evidence(self.classifier.head)

    @cached_property
    def target_record(self) -> TargetRecord:
        return TargetRecord.read(self.folder.target_record)

    @cached_property
    def labels(self) -> Labels:
        """Those that its user gave, in this round and in earlier ones."""
        return StoredLabels(self.folder).read()

    def read(self, data: Images) -> Domain:
        """With the run's columns where a table has them, and on its target's scale unless this is its source."""
        config, given = self._config_if_whole, self._reading
        path, label, level = (given.get(key, getattr(config, key)) for key in LAYOUT_KEYS)
        columns = Columns(path, label, bool(given.keys() & set(LAYOUT_KEYS)), level)
        in_source = isinstance(data, str | Path) and any(map(Path(data).absolute().is_relative_to, config.sources))
        limits = given.get("pixel_range") or (None if in_source else config.target_pixel_range) or config.pixel_range
        scales = self.scales("source" if in_source else "target")
        return read_domain(data, self.data_root, self.skip_bad, columns, limits, scales)

    def views(self, paths: Sequence[Path], scale: Scale = NO_SCALE) -> ImageViews:
        return ImageViews(paths, self.card.preprocessing.scaled(scale), AugmentOptions(), self.device, memory_gib=0)

    def scales(self, first: str) -> Sequence[Scale]:
        """Those that the run was trained with."""
        return [self.card.scales[first], *self.card.scales.values()]

    def config(self) -> Config:
        return settings.stored(self.folder.config)

    @cached_property
    def _config_if_whole(self) -> Config:
        """A model predicts without its config.yaml."""
        with suppress(TcplError):
            return self.config()
        return build_config({})

    @property
    def is_frozen(self) -> bool:
        return self._config_if_whole.freeze_backbone

    def inputs(self) -> list[Path | None]:
        return self._config_if_whole.inputs

    def training_domain(self, role: str, moved_to: Data | None = None) -> Domain:
        """The run's "source" or "target", in content order."""
        config = self.config()
        if moved_to is None:
            if getattr(config, role) is None:
                raise TcplError(f"The run's {role} is not on record. Give its images as files, with --{role}.")
            for origin in several(getattr(config, role)):
                if not origin.exists():
                    raise TcplError(f"The run's {role}, {origin}, is no longer there. Say where it is with --{role}.")
        changes = {"data_root": self.data_root or config.data_root, "skip_bad": self.skip_bad or config.skip_bad}
        changes |= self._reading | ({"target_pixel_range": None} if "pixel_range" in self._reading else {})
        return read_role(config.model_copy(update=changes), role, moved_to, self.scales(role)).in_content_order()

    def encoded(self, domain: Domain, backbone: Any = None) -> tuple[Classifier, Views]:
        """A classifier and clean views that fit it: for a frozen run, the head alone and the cached feature maps."""
        backbone, config = backbone or self.classifier.backbone, self._config_if_whole
        if config.precision == "auto" and self.card.precision == "fp32":  # whatever this processor could do
            config = config.model_copy(update={"precision": "fp32"})
        if config.freeze_backbone and not isinstance(domain.paths[0], Item):  # images in memory seldom come again
            with suppress(TcplError):  # a cache that is full or read-only
                return self.classifier.on(nn.Identity()), frozen_views(
                    config, domain, backbone, self.card.preprocessing
                )
        return self.classifier.on(backbone), self.views(domain.paths, domain.scale)

    def units_in_use(self) -> torch.Tensor:
        return self.head.origins().images.cpu() != UNSET

    def unit_names(self, units: torch.Tensor) -> list[str]:
        """The units marked in a (C, U) mask, as `class:number`."""
        return [f"{self.card.classes.names[label]}:{unit}" for label, unit in units.nonzero().tolist()]
