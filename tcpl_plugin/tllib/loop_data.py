"""The two domains of someone else's loop, as the views that our own passes read."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.views import ImageViews, Views
from tcpl_plugin.tllib.datasets import LoopDataset
from tcpl_plugin.tllib.transforms import Levels, Transform, TransformedViews, model_input
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.files import digest_of


@dataclass(frozen=True)
class LoopData:
    """The source keeps its dataset's indices. The target is in content order, so its labels cannot steer training."""

    source_dataset: LoopDataset
    target_dataset: LoopDataset | None
    num_classes: int
    transform: Transform | None
    preprocessing: Preprocessing | None
    """What `transform` does. Where that is not known, a domain's pictures are the model's inputs themselves."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @cached_property
    def labels(self) -> Tensor:
        labels = self.source_dataset.labels
        if faults := [f"item {n} has {label}" for n, label in enumerate(labels) if not 0 <= label < self.num_classes]:
            raise TcplError(f"A source label is an integer from 0 to {self.num_classes - 1}, but:{bulleted(faults)}")
        return torch.tensor(labels)

    @cached_property
    def source(self) -> Domain:
        return self._domain(self.source_dataset, [])

    @cached_property
    def target(self) -> Domain | None:
        dataset = self.target_dataset
        return None if dataset is None else self._domain(dataset, dataset.digests).subset(self._target_order)

    @cached_property
    def target_rows(self) -> Tensor:
        """For each index of the target's dataset, the image's place in `target`."""
        return torch.tensor(self._target_order).argsort()

    def target_labels(self) -> Tensor:
        """Only to score a finished run."""
        assert self.target_dataset is not None
        labels = self.target_dataset.scoring_labels(self.source_dataset, self.num_classes)
        return torch.tensor(labels)[self._target_order]

    @cached_property
    def identity(self) -> int:
        """Stored pseudo-labels and evidence mean nothing beside other data."""
        names = [path.name for path in self.source.paths]
        return int(digest_of([names, self.labels.tolist(), self.target and self.target.digests])[:15], 16)

    @cached_property
    def example_inputs(self) -> Tensor:
        transform = None if self.source_dataset.is_prepared else self.transform
        return torch.stack([model_input(transform, image) for image in self.source_dataset.examples])

    @cached_property
    def levels(self) -> Levels:
        return Levels.of(self.example_inputs)

    def views(self, config: Config, device: torch.device) -> tuple[Views, Views | None]:
        """Of the source and of the target."""

        def of(domain: Domain, dataset: LoopDataset, order: Any) -> Views:
            if self.preprocessing is None:
                return TransformedViews(
                    lambda n: self._input(dataset, order[n]), len(domain), self.levels, config.augment, device
                )
            preprocessing = self.preprocessing.scaled(domain.scale)
            return ImageViews(domain.paths, preprocessing, config.augment, device, config.image_cache_gib)

        source = of(self.source, self.source_dataset, range(len(self.source)))
        if self.target is None or self.target_dataset is None:
            return source, None
        return source, of(self.target, self.target_dataset, self._target_order)

    @cached_property
    def _target_order(self) -> list[int]:
        digests = [] if self.target_dataset is None else self.target_dataset.digests
        return sorted(range(len(digests)), key=digests.__getitem__)

    def _input(self, dataset: LoopDataset, index: int) -> Tensor:
        return model_input(None if dataset.is_prepared else self.transform, dataset.image(index))

    def _picture(self, dataset: LoopDataset, index: int) -> Any:
        if self.preprocessing is None:
            return self.levels.picture(self._input(dataset, index))
        return dataset.as_picture(dataset.image(index), self.preprocessing)

    def _domain(self, dataset: LoopDataset, digests: list[str]) -> Domain:
        paths = (self.preprocessing and dataset.files) or dataset.pictures(partial(self._picture, dataset))
        return Domain(Path(f"<{dataset.role}>"), paths, [None] * len(paths), digests=digests, scale=dataset.scale)
