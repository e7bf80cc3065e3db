"""Going on from a first run: with a few labels, suggested or random, and without the source."""

import csv
from pathlib import Path
from statistics import mean

from common import print_table
from pairs import RESNET, Bench, Pair, arrow, write_labels

from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.runs.suggest import suggest

COUNTS = {"AW": 93, "RM": 20}
SEEDS = (0, 1, 2)


def labels_for(bench: Bench, pair: Pair, seed: int, random: bool) -> Path:
    """What `tcpl suggest` asks for, filled in with the true classes."""
    bench.run(pair, first := f"tcpl-{seed}" if seed else "tcpl", keep=True, seed=seed, **RESNET)
    file = bench.folder(pair, "labels") / f"{'random' if random else 'suggested'}-{seed}.csv"
    if not file.exists():
        run = StoredRun(bench.folder(pair, first) / "run")
        suggest(run, COUNTS[pair.name[:2]], asked := file.with_stem("asked"), random=random)
        rows = csv.DictReader(asked.read_text(encoding="utf-8-sig").splitlines())
        write_labels(file, [Path(row["path"]) for row in rows])
    return file


def with_labels(bench: Bench, pair: Pair, seed: int, recipe: str = "tcpl", random: bool = False) -> float:
    labels = labels_for(bench, pair, seed, random)
    return bench.run(pair, f"{recipe}-{labels.stem}", recipe=recipe, labels=labels, seed=seed, **RESNET)[
        "target_accuracy"
    ]


def labels(bench: Bench) -> None:
    rows = []
    for letters, count in COUNTS.items():
        for pair, seeds in [(bench.pair(letters), SEEDS[:1]), (bench.pair(letters, "tail"), SEEDS)]:
            choices = [{}, {"random": True}, {"recipe": "source-only"}]
            found = [[with_labels(bench, pair, seed, **choice) for seed in seeds] for choice in choices]
            lead = min(ours - theirs for ours, theirs in zip(found[0], found[2], strict=True))
            before = bench.run(pair, "tcpl", keep=True, **RESNET)["accuracy"]
            rows.append([arrow(pair.name), count, before, *map(mean, found), lead])
    print_table(
        ["Task", "Labels", "None", "Suggested", "Random", "Suggested, source-only", "Least lead over that"], rows
    )


def source_free(bench: Bench) -> None:
    """The earlier run is `source-only` on the source alone, given to the prototype head so that it has evidence."""
    rows = []
    for letters in COUNTS:
        whole = bench.pair(letters)
        at_home = Pair(f"{letters[0]}-alone", whole.source, whole.source)
        bench.run(at_home, "prototypes", keep=True, pseudo_labels=False, **RESNET)
        for pair in [whole, *(bench.pair(letters, "partial", draw) for draw in (0, 1))]:
            earlier = bench.folder(at_home, "prototypes") / "run"
            runs = [
                bench.run(pair, "source-only", recipe="source-only", **RESNET),
                bench.run(pair, "tcpl", keep=True, **RESNET),
                bench.run(pair._replace(source=None), "source-free", from_run=earlier),
            ]
            rows.append([arrow(pair.name), *(run["accuracy"] for run in runs)])
    print_table(["Task", "source-only", "With the source", "Without it"], rows)


if __name__ == "__main__":
    Bench.main(__doc__, labels, source_free)
