"""The cells of a comparison: methods × tasks × seeds, each with its whole configuration."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
import yaml

from tcpl_plugin.backbones.text import reads_text
from tcpl_plugin.compare.shapes import WHOLE
from tcpl_plugin.config import recipes
from tcpl_plugin.config.recipes import DEFAULT_RECIPE, PublicDataset
from tcpl_plugin.config.settings import DATA_KEYS, Config
from tcpl_plugin.data.views import batches
from tcpl_plugin.evaluation.predictions import accuracies
from tcpl_plugin.labelers.proposal import AUTO
from tcpl_plugin.nn.registry import HEADS, LOSSES
from tcpl_plugin.runs.settings import resolve
from tcpl_plugin.training.encoding import frozen_views, preprocessing_of, starting_backbone, text_scorer
from tcpl_plugin.training.task import Task
from tcpl_plugin.utils.devices import choose_device
from tcpl_plugin.utils.errors import TcplError, suggestion
from tcpl_plugin.utils.files import digest_of
from tcpl_plugin.utils.sampling import UNSET

logger = logging.getLogger(__name__)

BASELINE = "source-only"
_CATALOGUE = yaml.safe_load((recipes.FOLDER / "_comparisons.yaml").read_bytes())
GROUPS: dict[str, list[str]] = _CATALOGUE["groups"]
TITLES: dict[str, str] = _CATALOGUE["titles"]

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

ZERO_SHOT = "zero-shot"


@dataclass(frozen=True)
class Method:
    """Written as parts joined by +: a recipe or a script, a head, an alignment, `pl`, and KEY=VALUE settings."""

    name: str
    title: str
    """As a paper would name it."""
    recipe: str = BASELINE
    script: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    is_zero_shot: bool = False

    @classmethod
    def parse(cls, text: str) -> "Method":
        names = []
        titles = []
        losses = list[str]()
        start = dict[str, Any]()
        settings = dict[str, Any]()
        for part in text.split("+"):
            key, is_setting, value = part.partition("=")
            title = TITLES.get(part, part)
            if is_setting:
                settings[key.replace("-", "_")] = value.split(",") if "," in value or key.endswith("sizes") else value
            elif not start and part in recipes.recipe_names():
                start = {"recipe": part}
                if part in LOSSES:  # so that cdan+mcc has both
                    losses.append(part)
            elif not start and part == ZERO_SHOT:
                start = {"is_zero_shot": True}
            elif not start and (file := Path(part).expanduser()).is_file():
                if file.suffix == ".py":  # tllib's dann.py takes the steps and the batch of the recipe `dann`
                    recipe = file.stem if file.stem in recipes.recipe_names() else BASELINE
                    start, part = {"script": file.absolute(), "recipe": recipe}, file.name
                else:
                    start, part = {"recipe": str(file)}, file.stem
                title = file.name
            elif part in HEADS:
                settings["head"], title = part, f"{part} head"
            elif part in ("none", *LOSSES):
                settings["alignment"] = (*losses, part) if losses else part
                losses.append(part)
            elif part == "pl":
                settings["pseudo_labels"] = True
            else:
                known = [*recipes.recipe_names(), *HEADS, *LOSSES, *GROUPS, ZERO_SHOT]
                raise TcplError(
                    f"In the method '{text}', '{part}' is not a recipe, an existing script, a head, an alignment, "
                    f"'pl' or KEY=VALUE.{suggestion(part, known)}"
                )
            names.append(part)
            titles.append(title)
        if settings.get("labeler", "auto") != "auto":  # then `pl` is not our labeler
            titles = [title for title in titles if title != TITLES["pl"]]
        return cls("+".join(names), ", ".join(titles), **start, settings=settings)


def parse_methods(texts: Sequence[str]) -> list[Method]:
    """Each of `texts` is a method or the name of a group."""
    members = [member for text in texts for member in GROUPS.get(text, [text])]
    methods = [Method.parse(member) for member in dict.fromkeys(members)]
    if len({method.name for method in methods}) < len(methods):
        raise TcplError("Two of the methods have the same name. Rename one of their files.")
    return methods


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
        return f"{self.method.title}, {even}" if is_even and even not in self.method.title else self.method.title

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
    if reads_text and "default" in methods:
        methods = [*methods, "class-names"]
    parsed = parse_methods([*methods, *added])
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
    switch = rest.pop("pseudo_labels", None)
    if switch is not None:
        parts.append("pl" if switch in ("on", True) else f"pseudo_labels={switch}")
    labeler = rest.pop("labeler", None)
    if labeler:
        parts.append(f"labeler={labeler}")
    return ["+".join([recipe or DEFAULT_RECIPE, *parts])] if recipe or parts else [], rest


def _would_read_names(method: Method, config: Config) -> bool:
    by_labeler = config.pseudo_labels and config.labeler in LABELERS_WITH_NAMES and not method.script
    return config.text and (method.is_zero_shot or by_labeler)


def _tasks(tasks: Sequence[str], given: Config) -> list[dict[str, Any]]:
    """Each task's source and target; one task that changes neither, if none is asked for."""
    if not tasks and given.dataset is not None and given.source is None:
        tasks = PublicDataset.named(given.dataset).tasks
    malformed = [task for task in tasks if task.count(":") != 1 or not all(task.split(":"))]
    if malformed:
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


def has_zero_shot(config: Config) -> bool:
    as_published = config.pooled_output and config.pretrained and config.weights is None
    return config.text and as_published and reads_text(config.backbone)


def zero_shot(config: Config, task: Task) -> dict[str, Any]:
    cosines = text_scorer(config, task.classes.names)
    if cosines is None:
        raise TcplError("It needs a SigLIP or a CLIP, with its own weights, its pooled output and --text on.")
    backbone = starting_backbone(config, choose_device(config.device))
    domain, labels = task.test or (task.target, task.target_labels)
    views = frozen_views(config, domain, backbone, preprocessing_of(config, backbone))
    started, pooled = time.monotonic(), views.pooled()
    predictions = torch.cat([cosines(pooled.clean(rows).pooled).argmax(1) for rows in batches("naming", pooled)]).cpu()
    known, names = labels != UNSET, task.classes.true_names
    scores = accuracies(labels[known].numpy(), predictions[known].numpy(), names) if known.any() else {}
    return scores | {"steps": 0, "seconds": time.monotonic() - started}
