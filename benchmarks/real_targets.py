"""The default against the baselines on whole, long-tailed, partial and open targets, and how honest its verdict is."""

from statistics import mean
from typing import Any

from common import TASKS, print_table, task_names
from pairs import BASELINES, RESNET, Bench, Pair, arrow

from tcpl_plugin.evaluation.validators import VALIDATOR_NAMES

PAIRS, DRAWS = ["RM", "MR", "AW", "WA"], (0, 1)
RECIPES = [*BASELINES, "tcpl"]


def of_shape(bench: Bench, shape: str) -> list[Pair]:
    return [bench.pair(letters, shape, draw) for letters in PAIRS for draw in DRAWS[: 1 if shape == "whole" else None]]


def run(bench: Bench, pair: Pair, recipe: str) -> dict[str, Any]:
    return bench.run(pair, recipe, recipe=recipe, keep=recipe == "tcpl", **RESNET)


def shaped_runs(bench: Bench) -> dict[str, dict[str, dict[str, Any]]]:
    """By shape, task and recipe."""
    return {
        shape: {pair.name: {recipe: run(bench, pair, recipe) for recipe in RECIPES} for pair in of_shape(bench, shape)}
        for shape in ("whole", "tail", "partial")
    }


def shapes(bench: Bench) -> None:
    results = shaped_runs(bench)
    tasks = {name: runs for of_one in results.values() for name, runs in of_one.items()}
    rows = [[arrow(name), *(runs[recipe]["accuracy"] for recipe in RECIPES)] for name, runs in tasks.items()]
    for shape, of_one in results.items():
        rows.append([f"Mean, {shape}", *(mean(runs[r]["accuracy"] for runs in of_one.values()) for r in RECIPES)])
    worst = (min(runs[r]["accuracy"] - runs["source-only"]["accuracy"] for runs in tasks.values()) for r in RECIPES)
    print_table(["Task", *RECIPES], [*rows, ["Worst, against source-only", *worst]])


def verdicts(bench: Bench) -> None:
    tasks, rows = [runs for of_one in shaped_runs(bench).values() for runs in of_one.values()], []
    for title, recipes in {"tcpl": ["tcpl"], "dann, cdan, mdd, mcc": BASELINES[1:]}.items():
        runs = [(task[r], task[r]["accuracy"] - task["source-only"]["accuracy"]) for task in tasks for r in recipes]
        lost = [one["verdict"] == "helped" for one, gain in runs if gain <= -3]
        gained = [one["verdict"] == "helped" for one, gain in runs if gain >= 5]
        error = mean(abs(one["estimated_accuracy"] - one["accuracy"]) for one, _ in runs)
        auroc = mean(one["auroc"] for one, _ in runs if one["auroc"] is not None)
        rows.append([title, error, f"{sum(lost)} of {len(lost)}", f"{sum(gained)} of {len(gained)}", f"{auroc:.3f}"])
    print_table(["Runs", "Error of the estimate", "Lost 3, yet `helped`", "Gained 5, and `helped`", "AUROC"], rows)


def validators(bench: Bench) -> None:
    """How far below the best of a task's six models each validator's choice falls, on average."""
    shaped, rows = shaped_runs(bench), []
    for name in VALIDATOR_NAMES:

        def loss(runs: list[dict[str, Any]], name: str = name) -> float:
            return max(run["accuracy"] for run in runs) - max(runs, key=lambda run: run["validators"][name])["accuracy"]

        tasks = [task for of_one in shaped.values() for task in of_one.values()]
        rows.append([name, *(mean(loss([task[r] for r in among]) for task in tasks) for among in (RECIPES, BASELINES))])
    print_table(["Validator", "Among all six", "Among the baselines"], rows)


def new_images(bench: Bench) -> None:
    rows = []
    for letters in PAIRS:
        pair, new = bench.halves(letters)
        seen = bench.run(pair, "tcpl", new=new, **RESNET)
        rows.append([arrow(letters), *(f"{on['accuracy']:.1f}, {on['auroc']:.3f}" for on in (seen, seen["new"]))])
    print_table(["Accuracy, AUROC", "The half adapted to", "The other half"], rows)


def unshifted(bench: Bench) -> None:
    """One half of a domain to its other half, where there is nothing to adapt to."""
    rows = []
    for letters in ("AW", "WA", "MR"):
        half, other = bench.halves(letters)
        pair = Pair(letters[1] * 2, half.target, other)
        rows.append([arrow(pair.name), *(run(bench, pair, r)["accuracy"] for r in ("source-only", "mcc", "tcpl"))])
    print_table(["Task", "source-only", "mcc", "tcpl"], rows)


def unknown(bench: Bench) -> None:
    for shape, key in {"open": "target_h_score", "whole": "called_unknown"}.items():
        found = {p.name: bench.run(p, "unknown", unknown=True, **RESNET)[key] for p in of_shape(bench, shape)}
        print_table(["", *map(arrow, found), "Mean"], [[key, *found.values(), mean(found.values())]])


def office(bench: Bench) -> None:
    results = {recipe: [run(bench, bench.pair(task), recipe)["accuracy"] for task in TASKS] for recipe in RECIPES}
    linear = (bench.run(bench.pair(task), "linear", head="linear", **RESNET) for task in TASKS)
    memory = (bench.run(bench.pair(task), "memory", head="memory", **RESNET) for task in TASKS)
    results |= {
        f"tcpl, {n} head": [r["accuracy"] for r in runs] for n, runs in {"linear": linear, "memory": memory}.items()
    }
    print_table(["Recipe", *task_names(TASKS), "Mean"], [[name, *row, mean(row)] for name, row in results.items()])


if __name__ == "__main__":
    Bench.main(__doc__, shapes, verdicts, validators, new_images, unshifted, unknown, office)
