"""What the report says is wrong with the data: the target's images, those of no known class, and suspect labels."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tcpl_plugin.data.domains import Domain
from tcpl_plugin.evaluation.grouping import groups_of
from tcpl_plugin.evaluation.health import Health
from tcpl_plugin.report.run_report import Strip, Suspects, Tile
from tcpl_plugin.training.task import Task

SHOWN_OF_A_KIND = 8
COPY_GROUPS_SHOWN = 4
SUSPECTS_SHOWN = 300


def _strip(title: str, target: Domain, rows: Sequence[int], most: int = SHOWN_OF_A_KIND) -> Strip:
    return Strip(title, [Tile(target.paths[row], target.paths[row].name) for row in rows[:most]])


def health_in_words(health: Health, examined: int, total: int) -> str:
    counts = {
        "near-copies of another": sum(len(group) - 1 for group in health.near_copies),
        "blank": len(health.blank),
        "corrupt-looking": len(health.noisy),
    }
    images = f"the {total:,} images"
    if examined < total:
        images = f"a random {examined:,} of {images}, on which the gallery rests too,"
    if not any(counts.values()):
        return f"None of {images} is blank, corrupt-looking, or a near-copy of another."
    found = "; ".join(f"{kind}: {count:,}" for kind, count in counts.items() if count)
    return f"Of {images.rstrip(',')}, {found}. Each counts as an image in the figures below."


def health_strips(health: Health, target: Domain) -> list[Strip]:
    kinds = {"Blank": health.blank, "Corrupt-looking": health.noisy}
    strips = [_strip(f"{kind}: {len(rows):,}", target, rows) for kind, rows in kinds.items() if rows]
    strips += [_strip(f"{len(rows):,} near-copies", target, rows, 2) for rows in health.near_copies[:COPY_GROUPS_SHOWN]]
    if health.unlike_source:
        strips.append(_strip("The least like anything in the source. Do they belong?", target, health.unlike_source))
    return strips


def unknown_groups(target: Domain, features: Tensor, is_unknown: Tensor) -> list[Strip]:
    rows = torch.nonzero(is_unknown)[:, 0]
    groups = [rows[group].tolist() for group in groups_of(features[rows])] if len(rows) else []
    return [_strip(f"Group {n}: {len(group):,} of them", target, group) for n, group in enumerate(groups, 1)]


def suspects_of(
    task: Task, listed: Collection[str], cited: Collection[Path] | None, score: Callable[[Domain], Tensor]
) -> Suspects | None:
    """`listed` is `suspect_labels`. `cited` holds the origins of the evidence, or is None if the head keeps none.

    `score` gives the model's scores (N, C) for some images.
    """
    paths, listed = task.source.paths, set(listed)
    origins = [(task.originals or {}).get(path, path) for path in paths]
    rows = [row for row, origin in enumerate(origins) if str(origin) in listed]
    if not rows:
        return None
    rows.sort(key=lambda row: int(task.labels[row]))
    about = f"These source images, {len(rows):,} of {len(paths):,}, look more like another class than their own."
    about += " Each names the other class that the model scores highest."
    if len(rows) > SUSPECTS_SHOWN:
        about += f" The first {SUSPECTS_SHOWN} are here, and metrics.json lists all under suspect_labels."
    if cited is not None and not any(origins[row] in cited for row in rows):
        about += " None is ever cited."
    about += " Correct the wrong ones in your data, and train again."

    rows = rows[:SUSPECTS_SHOWN]
    # The model was trained on these labels, so its best class may well be the wrong label itself.
    others = score(task.source.subset(rows)).scatter(1, task.labels[rows, None], -torch.inf).argmax(1)
    names = task.classes.names
    tiles = []
    for row, other in zip(rows, others.tolist(), strict=True):
        caption = f"labelled {names[task.labels[row]]}: {origins[row].name}. Looks like {names[other]}"
        tiles.append(Tile(paths[row], caption, origin=None if cited is None else origins[row]))
    return Suspects(about, tiles)
