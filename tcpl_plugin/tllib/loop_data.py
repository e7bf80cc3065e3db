"""The two domains of someone else's loop, as the views that our own passes read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.datasets import file_of
from tcpl_plugin.data.decoding import Item
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.views import ImageViews, Views, strong_view, weak_view
from tcpl_plugin.nn.augment import AugmentOptions
from tcpl_plugin.tllib.datasets import LoopDataset
from tcpl_plugin.tllib.transforms import as_picture
from tcpl_plugin.utils.errors import TcplError, bulleted
from tcpl_plugin.utils.files import digest_of


@dataclass(frozen=True)
class LoopData:
    """The source keeps its dataset's indices. The target is in content order, so its labels cannot steer training."""

    source_dataset: LoopDataset
    target_dataset: LoopDataset | None
    num_classes: int
    preprocessing: Preprocessing | None
    """What the validation transform does. Where that is not known, the pictures are the model's inputs themselves."""
    decoded: dict[Any, Any] = field(default_factory=dict)
    """As in `ImageViews`."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @cached_property
    def labels(self) -> Tensor:
        labels = self.source_dataset.labels
        faults = [f"item {n} has {label}" for n, label in enumerate(labels) if not 0 <= label < self.num_classes]
        if faults:
            raise TcplError(f"A source label is an integer from 0 to {self.num_classes - 1}, but:{bulleted(faults)}")
        return torch.tensor(labels)

    @cached_property
    def source(self) -> Domain:
        return self._domain(self.source_dataset, [])

    @cached_property
    def target(self) -> Domain | None:
        dataset = self.target_dataset
        return None if dataset is None else self._domain(dataset, dataset.digests).subset(self.target_order.tolist())

    @property
    def target_size(self) -> int:
        return 0 if self.target_dataset is None else len(self.target_dataset)

    @cached_property
    def target_order(self) -> Tensor:
        """For each image of `target`, its index in the dataset."""
        digests = [] if self.target_dataset is None else self.target_dataset.digests
        return torch.tensor(sorted(range(len(digests)), key=digests.__getitem__))

    @cached_property
    def target_rows(self) -> Tensor:
        """For each index of the dataset, the image's place in `target`."""
        return self.target_order.argsort()

    @cached_property
    def identity(self) -> int:
        """Stored pseudo-labels and evidence mean nothing beside other data."""
        names = [path.name for path in self.source.paths]
        return int(digest_of([names, self.labels.tolist(), self.target and self.target.digests])[:15], 16)

    @cached_property
    def picturing(self) -> Preprocessing:
        """From pictures to inputs. Without `preprocessing`, black and white are the extremes of a few inputs."""
        if self.preprocessing is not None:
            return self.preprocessing
        inputs = self.source_dataset.example_inputs(self.source_dataset.val_transform)
        low, side = inputs.amin((0, 2, 3)), inputs.shape[-1]
        span = (inputs.amax((0, 2, 3)) - low).clamp(min=1e-6)
        return Preprocessing(side, side, tuple((-low / span).tolist()), tuple((1 / span).tolist()))

    def views(self, config: Config, device: torch.device) -> tuple[Views, Views | None]:
        """Of the source and of the target."""

        def of(domain: Domain, dataset: LoopDataset, order: Sequence[int]) -> Views:
            if self.preprocessing is None or dataset.gives_inputs:
                return InputViews(dataset.input, order, self.picturing, config.augment, device)
            how = self.preprocessing.scaled(domain.scale), config.augment, device, config.image_cache_gib
            return ImageViews(domain.paths, *how, grey=dataset.channels == 1, decoded=self.decoded)

        source = of(self.source, self.source_dataset, range(len(self.source)))
        if self.target is None or self.target_dataset is None:
            return source, None
        return source, of(self.target, self.target_dataset, self.target_order.tolist())

    def _domain(self, dataset: LoopDataset, digests: list[str]) -> Domain:
        def picture(index: int) -> Any:
            shows_inputs = self.preprocessing is None or dataset.gives_inputs
            return as_picture(dataset.input(index), self.picturing) if shows_inputs else dataset.read(index)[0]

        origin, paths = Path(f"<{dataset.role}>"), dataset.files
        if self.preprocessing is None or not paths:
            paths = lazy_paths(picture, [file_of(dataset.bare, n) or origin / str(n) for n in range(len(dataset))])
        return Domain(origin, paths, [None] * len(paths), digests=digests, scale=dataset.scale)


def lazy_paths(picture: Callable[[int], Any], names: Sequence[Path]) -> list[Path]:
    """Paths that open as `picture(index)`."""

    class Pictures:
        __getitem__ = staticmethod(picture)

    pictures = Pictures()
    return [Item.of(pictures, index, name) for index, name in enumerate(names)]


@dataclass(frozen=True)
class InputViews:
    """Views of images that are known only as a model's inputs. They are augmented after their transform."""

    read: Callable[[int], Tensor]
    order: Sequence[int]
    picturing: Preprocessing
    augment: AugmentOptions
    device: torch.device

    def __len__(self) -> int:
        return len(self.order)

    def prefetch(self, indices: Tensor) -> None:
        """Images are read when they are asked for."""

    def pooled(self) -> Self:
        return self

    def clean(self, indices: Tensor) -> Tensor:
        return torch.stack([self.read(self.order[index]) for index in indices.tolist()]).to(self.device)

    def weak(self, indices: Tensor, generator: Generator) -> Tensor:
        return self._augmented(weak_view, indices, generator)

    def strong(self, indices: Tensor, generator: Generator, member: int | None = None) -> Tensor:
        return self._augmented(strong_view, indices, generator)

    def _augmented(self, view: Callable[..., Tensor], indices: Tensor, generator: Generator) -> Tensor:
        pixels = (255 * as_picture(self.clean(indices), self.picturing)).round().byte()
        _, channels, height, width = pixels.shape
        views = view(pixels.expand(-1, 3, -1, -1).contiguous(), max(height, width), self.augment, generator)
        return self.picturing.normalise(F.interpolate(views[:, :channels].float(), (height, width), mode="bilinear"))
