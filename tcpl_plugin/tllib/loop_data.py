"""The two domains of someone else's loop, as the views that our own passes read."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Generator, Tensor

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.augment import strong_view, weak_view
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import Preprocessing, open_image
from tcpl_plugin.data.pixels import open_pixels
from tcpl_plugin.data.views import ImageViews, Views
from tcpl_plugin.tllib.datasets import LoopDataset, digests_of
from tcpl_plugin.tllib.transforms import InputTransform
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.files import digest_of


class LoopData:
    """The source keeps its dataset's indices. The target is in content order, so its labels cannot steer training."""

    def __init__(self, source: Any, target: LoopDataset | None, val_transform: Any, num_classes: int) -> None:
        self.source_dataset, self.target_dataset, self.num_classes = LoopDataset(source, "source"), target, num_classes
        self.transform = InputTransform(val_transform, self.source_dataset)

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
        return self._domain(self.source_dataset)

    @cached_property
    def target(self) -> Domain | None:
        return None if self.target_dataset is None else self._unordered_target.subset(self._target_order)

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

    def views(self, config: Config, device: torch.device, as_stored: bool = False) -> tuple[Views, Views | None]:
        """Of both domains: through the loop's transform, or `as_stored` through the nearest that a run can hold."""

        def of(domain: Domain) -> Views:
            if (stored := self.transform.preprocessing) is None or not (as_stored or self.transform.is_stored_exactly):
                return TransformedViews(domain, self.transform, config, device)
            return ImageViews(domain.paths, stored.scaled(domain.scale), config.augment, device, config.image_cache_gib)

        return of(self.source), None if self.target is None else of(self.target)

    @cached_property
    def _unordered_target(self) -> Domain:
        assert self.target_dataset is not None
        domain = self._domain(self.target_dataset)
        return replace(domain, digests=digests_of(domain.paths))

    @cached_property
    def _target_order(self) -> list[int]:
        digests = self._unordered_target.digests
        return sorted(range(len(digests)), key=digests.__getitem__)

    def _domain(self, dataset: LoopDataset) -> Domain:
        pictures = dataset.pictures(self.transform.levels_in(dataset))
        return Domain(Path(f"<{dataset.role}>"), pictures, [None] * len(pictures), scale=dataset.scale)


class TransformedViews:
    """Views that end in a transform which is known only as a function, so each picture passes through it alone."""

    def __init__(self, domain: Domain, transform: InputTransform, config: Config, device: torch.device) -> None:
        self.domain, self.transform, self.config, self.device = domain, transform, config, device
        self._side, self._pool = max(transform.shape), ThreadPoolExecutor(ranks.cores())

    def __len__(self) -> int:
        return len(self.domain)

    def prefetch(self, indices: Tensor) -> None:
        """Pictures are read when they are asked for."""

    def pooled(self) -> Self:
        return self

    def clean(self, indices: Tensor) -> Tensor:
        def prepared(index: int) -> Tensor:
            return self.transform(open_image(self.domain.paths[index], self.domain.scale))

        return torch.stack(list(self._pool.map(prepared, indices.tolist()))).to(self.device)

    def weak(self, indices: Tensor, generator: Generator) -> Tensor:
        return self._transformed(weak_view(self._squares[indices], self._side, self.config.augment, generator))

    def strong(self, indices: Tensor, generator: Generator, member: int | None = None) -> Tensor:
        return self._transformed(strong_view(self._squares[indices], self._side, self.config.augment, generator))

    @cached_property
    def _squares(self) -> Any:
        decoding = Preprocessing(self._side, self._side, (), (), scale=self.domain.scale)
        return open_pixels(self.domain.paths, decoding, torch.device("cpu"), self.config.image_cache_gib)

    def _transformed(self, views: Tensor) -> Tensor:
        _, height, width = self.transform.shape
        pixels = views.round().clamp(0, 255).byte().permute(0, 2, 3, 1).numpy()
        pictures = (Image.fromarray(values).resize((width, height)) for values in pixels)
        return torch.stack(list(self._pool.map(self.transform, pictures))).to(self.device)
