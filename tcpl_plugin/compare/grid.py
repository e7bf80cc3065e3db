"""The cells of a comparison: methods × tasks × seeds, each with its whole configuration."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

from tcpl_plugin.compare.shapes import WHOLE
from tcpl_plugin.compare.zero_shot import ZERO_SHOT, has_zero_shot
from tcpl_plugin.config import recipes
from tcpl_plugin.config.public_datasets import PublicDataset
from tcpl_plugin.config.settings import DATA_KEYS, Config
from tcpl_plugin.heads import HEADS
from tcpl_plugin.losses import LOSSES
from tcpl_plugin.utils.errors import TcplError, suggestion
from tcpl_plugin.utils.files import digest_of

logger = logging.getLogger(__name__)

# What makes a comparison fair: every method takes these from the same place, whatever its own recipe says.
SHARED_KEYS = (*DATA_KEYS, "backbone", "weights", "pretrained", "freeze_backbone", "image_size", "steps", "snapshots")
SHARED_KEYS += ("crop_fraction", "pooled_output", "tune", "text", "class_names")
RESULT_FILE = "result.json"
LONGEST_FOLDER_NAME = 100
_GROUPS: dict[str, list[str]] = yaml.safe_load((Path(recipes.__file__).parent / "_comparisons.yaml").read_bytes())


@dataclass(frozen=True)
class Method:
    """Named as parts joined by +: a recipe or a script, a head, an alignment, `pl`, and KEY=VALUE settings."""

    name: str
    recipe: str = "source-only"
    script: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    is_zero_shot: bool = False

    @classmethod
    def parse(cls, text: str) -> "Method":
        names, losses, start, settings = [], list[str](), dict[str, Any](), dict[str, Any]()
        for part in text.split("+"):
            key, is_setting, value = part.partition("=")
            if is_setting:
                settings[key] = value.split(",") if "," in value or key.endswith("sizes") else value
            elif not start and part.endswith(".py") and Path(part).is_file():
                start, part = {"script": Path(part).absolute()}, Path(part).name
            elif not start and (part in recipes.recipe_names() or Path(part).is_file()):
                start, part = {"recipe": part}, Path(part).stem
            elif not start and part == ZERO_SHOT:
                start = {"is_zero_shot": True}
            elif part in HEADS:
                settings["head"] = part
            elif part in ("none", *LOSSES):
                settings["alignment"] = (*losses, part) if losses else part
                losses.append(part)
            elif part == "pl":
                settings["pseudo_labels"] = True
            else:
                known = [*recipes.recipe_names(), *HEADS, *_GROUPS, ZERO_SHOT]
                raise TcplError(
                    f"In the method '{text}', '{part}' is not a recipe, an existing script, a head, an alignment, "
                    f"'pl' or KEY=VALUE.{suggestion(part, known)}"
                )
            names.append(part)
        return cls("+".join(names), **start, settings=settings)


@dataclass(frozen=True)
class Cell:
    method: Method
    task: str
    config: Config
    folder: Path
    script_arguments: Sequence[str] = ()
    shape: str = WHOLE

    @property
    def lists(self) -> Path:
        """Where the cut of its task lies, which all methods share."""
        return self.folder.parents[2] / "_shapes" / self.folder.parent.name / self.folder.name


def plan(
    out: Path,
    methods: Sequence[str],
    tasks: Sequence[str],
    seeds: Sequence[int],
    recipe: str | None,
    settings: dict[str, Any],
    shapes: Sequence[str] = (WHOLE,),
) -> list[Cell]:
    """`recipe` and any head, alignment or pseudo_labels in `settings` describe one more method; the rest go to all."""
    settings = dict(settings)
    names = [name for method in methods for name in _GROUPS.get(method, [method])]
    losses = settings.pop("alignment", [])
    parts = [
        part
        for part in (recipe, settings.pop("head", None), *([losses] if isinstance(losses, str) else losses))
        if part
    ]
    if (switch := settings.pop("pseudo_labels", None)) is not None:
        parts.append("pl" if switch in ("on", True) else f"pseudo_labels={switch}")
    if parts:
        names.append("+".join(parts if recipe else [recipes.DEFAULT_RECIPE, *parts]))
    given = recipes.resolve(recipe or recipes.DEFAULT_RECIPE, settings)
    if given.from_run is not None:
        raise TcplError("A comparison trains every method from the start. Leave out --from, or give --weights RUN.")
    if "default" in methods and has_zero_shot(given):
        names.insert(0, ZERO_SHOT)
    parsed = [Method.parse(name) for name in dict.fromkeys(names)]
    if len({method.name for method in parsed}) < len(parsed):
        raise TcplError("Two of the methods have the same name. Rename one of their files.")
    if recipe is None and "backbone" not in settings and any(method.recipe == "foundation" for method in parsed):
        logger.warning(
            "All methods share one backbone, here %s. For its own, give --recipe foundation.", given.backbone
        )

    cells, data_of = [], dict[str, Any]()
    for task in _tasks(tasks, given):
        shared = recipes.resolve(recipe or recipes.DEFAULT_RECIPE, settings | task)
        name = f"{'+'.join(task['source'])}→{task['target']}" if task and shared.dataset else shared.task_name
        if data_of.setdefault(name, task) != task:
            raise TcplError(f"Two of the tasks would both be called {name}. Compare them in separate --out folders.")
        common = {"report": False} | settings | {key: getattr(shared, key) for key in SHARED_KEYS}
        for shape, seed, method in product(dict.fromkeys(shapes), dict.fromkeys(seeds or [given.seed]), parsed):
            if method.script and shared.freeze_backbone:
                raise TcplError(f"{method.name} always trains its backbone, so it cannot join --freeze-backbone.")
            config = recipes.resolve(method.recipe, common | method.settings | {"seed": seed})
            title = name if shape == WHOLE else f"{name} {shape}"
            folder = out / _folder_name(method.name) / _folder_name(name if shape == WHOLE else f"{name},{shape}")
            cells.append(Cell(method, title, config, folder / str(seed), shape=shape))
    return cells


def _tasks(tasks: Sequence[str], given: Config) -> list[dict[str, Any]]:
    """Each task's source and target; one task that changes neither, if none is asked for."""
    if not tasks and given.dataset is not None and given.source is None:
        tasks = PublicDataset.named(given.dataset).tasks
    if malformed := [task for task in tasks if task.count(":") != 1 or not all(task.split(":"))]:
        raise TcplError(f"Write a task as SOURCE:TARGET or SOURCE+SOURCE:TARGET, not '{malformed[0]}'.")
    root = Path() if given.dataset or given.data_root is None else given.data_root
    pairs = (task.split(":") for task in dict.fromkeys(tasks))
    return [
        {"source": [str(root / name) for name in source.split("+")], "target": str(root / target)}
        for source, target in pairs
    ] or [{}]


def _folder_name(name: str) -> str:
    safe = quote(name.replace("→", "-to-"), safe="+=,")
    return safe if len(safe) <= LONGEST_FOLDER_NAME else f"{safe[: LONGEST_FOLDER_NAME - 9]}-{digest_of(name)[:8]}"
