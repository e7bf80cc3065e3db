"""The cells of a comparison: methods × tasks × seeds, each with its whole configuration."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tcpl_plugin.compare.methods import TITLES, Method, parse_methods
from tcpl_plugin.compare.shapes import WHOLE
from tcpl_plugin.compare.zero_shot import has_zero_shot
from tcpl_plugin.config.public_datasets import PublicDataset
from tcpl_plugin.config.recipes import DEFAULT_RECIPE
from tcpl_plugin.config.settings import DATA_KEYS, Config
from tcpl_plugin.labelers.proposal import AUTO
from tcpl_plugin.runs.settings import resolve
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.files import digest_of

logger = logging.getLogger(__name__)

# What makes a comparison fair: every method takes these from the same place, whatever its own recipe says.
SHARED_KEYS = (
    *DATA_KEYS,
    *("backbone", "weights", "pretrained", "freeze_backbone", "tune", "pooled_output", "text", "class_names"),
    *("preprocessing", "image_size", "crop_fraction"),
)
LABELERS_WITH_NAMES = (AUTO, "propagation", "source-only")
"""Those that start from the source-only model's logits, to which class names are added."""
RESULT_FILE = "result.json"
LONGEST_FOLDER_NAME = 100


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

    @property
    def title(self) -> str:
        """Of the rows that share --class-shares even, only those that it changes say so."""
        config, even = self.config, TITLES["class_shares=even"]
        is_even = config.class_shares == "even" and config.pseudo_labels and config.labeler in (AUTO, "committee")
        return self.method.title + f", {even}" * (is_even and even not in self.method.title)

    @property
    def reads_class_names(self) -> bool:
        return _would_read_names(self.method, self.config) and has_zero_shot(self.config)


def plan(
    out: Path,
    methods: Sequence[str],
    tasks: Sequence[str],
    seeds: Sequence[int],
    recipe: str | None,
    settings: dict[str, Any],
    shapes: Sequence[str] = (WHOLE,),
) -> list[Cell]:
    """`recipe` and any head, alignment or labeler in `settings` describe one more method; the rest go to all."""
    added, settings = _split(recipe, settings)
    given = resolve(recipe or DEFAULT_RECIPE, settings)
    if given.from_run is not None:
        raise TcplError("A comparison trains every method from the start. Leave out --from, or give --weights RUN.")
    reads_text = has_zero_shot(given)
    parsed = parse_methods([*methods, *["class-names"] * (reads_text and "default" in methods), *added])
    if recipe is None and "backbone" not in settings and any(method.recipe == "foundation" for method in parsed):
        logger.warning(
            "All methods share one backbone, here %s. For its own, give --recipe foundation.", given.backbone
        )

    cells, data_of = [], dict[str, Any]()
    for task in _tasks(tasks, given):
        shared = resolve(recipe or DEFAULT_RECIPE, settings | task)
        name = f"{'+'.join(task['source'])}→{task['target']}" if task and shared.dataset else shared.task_name
        if data_of.setdefault(name, task) != task:
            raise TcplError(f"Two of the tasks would both be called {name}. Compare them in separate --out folders.")
        common = {"report": False} | settings | {key: getattr(shared, key) for key in SHARED_KEYS}
        if shared.dataset is None:  # on a public dataset, each method has a published length of its own
            common |= {"epochs": shared.epochs} if shared.epochs else {"steps": shared.steps}
        for shape, seed, method in product(dict.fromkeys(shapes), dict.fromkeys(seeds or [given.seed]), parsed):
            if method.script and shared.freeze_backbone:
                raise TcplError(f"{method.name} always trains its backbone, so it cannot join --freeze-backbone.")
            kept = {key: value for key, value in common.items() if key != "epochs" or "steps" not in method.settings}
            kept["labeler"] = resolve(method.recipe, method.settings).labeler  # which --committee.views would change
            config = resolve(method.recipe, kept | method.settings | {"seed": seed})
            if reads_text and not _would_read_names(method, config):
                config = config.model_copy(update={"text": False, "class_names": None})
            title = name if shape == WHOLE else f"{name} {shape}"
            folder = out / _folder_name(method.name) / _folder_name(name if shape == WHOLE else f"{name},{shape}")
            cells.append(Cell(method, title, config, folder / str(seed), shape=shape))
    return cells


def _split(recipe: str | None, settings: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """The method that the flags describe, if they do, and the other settings. Given to all, they would make one row."""
    rest = dict(settings)
    head, losses = rest.pop("head", None), rest.pop("alignment", [])
    parts = [*filter(None, [head]), *([losses] if isinstance(losses, str) else losses)]
    if (switch := rest.pop("pseudo_labels", None)) is not None:
        parts.append("pl" if switch in ("on", True) else f"pseudo_labels={switch}")
    if labeler := rest.pop("labeler", None):
        parts.append(f"labeler={labeler}")
    return ["+".join([recipe or DEFAULT_RECIPE, *parts])] if recipe or parts else [], rest


def _would_read_names(method: Method, config: Config) -> bool:
    by_labeler = config.pseudo_labels and config.labeler in LABELERS_WITH_NAMES and not method.script
    return config.text and (method.is_zero_shot or by_labeler)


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
