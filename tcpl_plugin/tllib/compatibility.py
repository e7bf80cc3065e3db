"""Mending tllib 0.4 for a current torch, torchvision and numpy, in memory. None of it changes a number."""

import functools
import multiprocessing.spawn
import shutil
import sys
from typing import Any, TypeVar

import numpy as np
import torch.utils.data.dataset
import torchvision.models.resnet
from torch.utils.data import DataLoader, RandomSampler


@functools.cache
def restore_removed_names() -> None:
    """Put back the three names that tllib needs, here and in every process that this one spawns."""
    vars(torch.utils.data.dataset).setdefault("T_co", TypeVar("T_co", covariant=True))
    vars(np).setdefault("float", float)
    names = [name for name in torchvision.models.resnet.__all__ if name.islower()]
    urls = {name: torchvision.models.get_model_weights(name)["IMAGENET1K_V1"].url for name in names}
    vars(torchvision.models.resnet).setdefault("model_urls", urls)

    # A spawned worker unpickles this dictionary before it imports anything of the user's.
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {"tcpl": _RestoreOnUnpickling()}


class _RestoreOnUnpickling:
    def __reduce__(self) -> tuple[Any, ...]:
        return restore_removed_names, ()


def with_a_full_batch(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The loader itself, unless its domain is smaller than a batch: then one that repeats images to fill it."""
    if len(loader) or loader.batch_size is None:
        return loader
    sampler = RandomSampler(loader.dataset, num_samples=loader.batch_size)  # type: ignore[arg-type]
    return DataLoader(loader.dataset, loader.batch_size, sampler=sampler, collate_fn=loader.collate_fn)


@functools.cache
def mend_tllib() -> None:
    from tllib.utils import analysis, data, logger

    start_iterating = data.ForeverDataIterator.__init__
    collect_feature = analysis.collect_feature
    checkpoint_path = logger.CompleteLogger.get_checkpoint_path
    start_logging = logger.TextLogger.__init__

    def iterate_small_domains_too(self: Any, data_loader: DataLoader[Any], device: Any = None) -> None:
        start_iterating(self, with_a_full_batch(data_loader), device)

    def collect_first_views(data_loader: DataLoader[Any], *arguments: Any, **options: Any) -> Any:
        batches = (views[:1] if isinstance(views, list) else [views] for views, *_ in with_a_full_batch(data_loader))
        return collect_feature(batches, *arguments, **options)

    def always_have_a_best(self: Any, name: Any = None) -> str:
        # At 0% a script first asks for `best` in order to load it, having never written it.
        asked = vars(self).setdefault("checkpoints_asked_for", set())
        if name == "best" and self.phase == "train" and "latest" in asked and "best" not in asked:
            shutil.copy(checkpoint_path(self, "latest"), checkpoint_path(self, "best"))
        asked.add(name)
        return checkpoint_path(self, name)

    def log_to_the_present_stdout(self: Any, filename: str, stream: Any = None) -> None:
        start_logging(self, filename, stream or sys.stdout)  # its default is the stdout of when it was imported

    logger.TextLogger.__init__ = log_to_the_present_stdout
    data.ForeverDataIterator.__init__ = iterate_small_domains_too
    analysis.collect_feature = collect_first_views
    logger.CompleteLogger.get_checkpoint_path = always_have_a_best
    # It stays sys.stdout after it is closed, so it must remain writable; and the real stdout is not its to close.
    logger.TextLogger.close = logger.TextLogger.flush
