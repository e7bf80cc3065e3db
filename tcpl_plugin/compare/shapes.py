"""Cutting a labelled task into the shapes that real targets have."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tcpl_plugin.config.settings import Config
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.sampling import UNSET
from tcpl_plugin.training.task import Task
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.files import digest_of
from tcpl_plugin.utils.outputs import Output

SHAPES = WHOLE, TAIL, PARTIAL, OPEN = "whole", "tail", "partial", "open"
IMBALANCE = 20
"""A tail's largest class has this many times the images of its smallest."""


def _drawn(words: Sequence[str], draw: int) -> list[int]:
    """A random order that, unlike a generator's, is the same in every version of Python and NumPy."""
    return sorted(range(len(words)), key=lambda index: digest_of([draw, words[index]]))


def kept_rows(shape: str, names: Sequence[str], digests: Sequence[str], order: Sequence[str], draw: int) -> list[int]:
    """The images that a cut keeps, of the source for `open` and otherwise of the target. `order` ranks the classes."""
    count, largest = len(order), max(Counter(names).values())
    if shape == TAIL:
        room = {name: max(1, round(largest / IMBALANCE ** (rank / (count - 1)))) for rank, name in enumerate(order)}
    else:
        room = dict.fromkeys(order[: max(2, round(count * (2 if shape == OPEN else 1) / 3))], largest)
    taken, rows = Counter[str](), []
    for row in _drawn(digests, draw):
        taken[names[row]] += 1
        rows += [row] * (taken[names[row]] <= room.get(names[row], 0))
    return sorted(rows)


def cut(config: Config, task: Task, shape: str, folder: Path, output: Output) -> Config:
    """Write `task`, in that shape, as lists in `folder`, and return `config` with those. Its seed draws the cut."""
    if shape == WHOLE:
        return config
    if task.labelled is not None or (task.target_labels == UNSET).any():
        raise TcplError("--shapes cuts a task by its classes, so every target image needs one, and --labels none.")
    labelled = {"source": (task.source, task.labels), "target": (task.target, task.target_labels)}
    labelled |= {"test": task.test} if task.test else {}
    names = {role: _names(domain, labels.tolist(), task.classes.names) for role, (domain, labels) in labelled.items()}
    roles = ["source"] if shape == OPEN else ["target", "test"]
    classes = sorted(set(names[roles[0]]))
    if len(classes) < (fewest := 2 if shape == TAIL else 3):
        raise TcplError(f"The shape '{shape}' needs {fewest} classes or more, and the {roles[0]} has {len(classes)}.")
    order, lists = [classes[index] for index in _drawn(classes, config.seed)], {}
    for role, (domain, _) in labelled.items():
        rows = (
            kept_rows(shape, names[role], domain.digests, order, config.seed) if role in roles else range(len(domain))
        )
        lists[role] = folder / f"{role}.csv"
        output.write_csv(lists[role], ["path", "label"], [(domain.paths[row], names[role][row]) for row in rows])
    return config.model_copy(update=lists | {"path_column": None, "label_column": None})


def _names(domain: Domain, labels: list[int], classes: list[str]) -> list[str]:
    """As the source calls each class, since a list may have been matched to it by number."""
    pairs = zip(labels, domain.names, strict=True)
    return [classes[label] if 0 <= label < len(classes) else name or "" for label, name in pairs]
