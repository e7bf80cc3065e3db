"""The IDC paper's claims on Office-31 with a frozen backbone: accuracy, rejection and source selection."""

import json
from argparse import Namespace
from itertools import product
from pathlib import Path
from typing import Any

import case_based  # noqa: F401
import torch
from common import domains, mean, office_parser, print_hardware, print_table, remembered, task_names

import tcpl_plugin
from tcpl_plugin.config import recipes
from tcpl_plugin.evaluation.predictions import predict, score
from tcpl_plugin.evaluation.selection import STRATEGIES
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.runs.select import MEASURES
from tcpl_plugin.training.builder import assemble
from tcpl_plugin.training.task import read_task

FRACTIONS = (0.1, 0.2, 0.6)
MODELS = ("Linear classifier", "IDC", "SIM", "CB")


def figures(scores: dict[str, Any]) -> dict[str, float]:
    curve = scores["rejection"]
    at_rate = dict(zip(curve["rates"], curve["accuracy"], strict=True))
    return {"accuracy": scores["accuracy"], "half": at_rate[0.5], "tenth": at_rate[0.9], "area": curve["area"]}


def scores_of(run: StoredRun) -> dict[str, Any]:
    target, classes = run.training_domain("target"), run.card.classes
    return score(
        predict(*run.encoded(target)), classes.labels(target).numpy(), classes.true_names, run.card.calibration
    )


def compare_heads(folder: Path, arguments: Namespace, task: str, seed: int) -> dict[str, Any]:
    shared = {"backbone": arguments.backbone, "freeze_backbone": True, "seed": seed, "report": False, "resume": True}
    for head in ("memory", "cases"):
        tcpl_plugin.train(*domains(arguments.office31, task), out=folder / head, recipe="idc", head=head, **shared)
    run = StoredRun(folder / "memory")
    learned = scores_of(run)
    run.classifier.head.bank.values.fill_(1)  # the values never reach the features, so this is `memory.value_lr: 0`
    found = [learned["linear"], learned, scores_of(run), scores_of(StoredRun(folder / "cases"))]
    return dict(zip(MODELS, map(figures, found), strict=True))


def compare_selections(folder: Path, run_folder: Path) -> dict[str, float]:
    """Each selection is the source of a `source-only` run, which reads its images from the whole source's cache."""
    run = StoredRun(run_folder)
    shared = run.config().model_dump(include={"source", "target", "backbone", "freeze_backbone", "seed"})
    config = recipes.resolve("source-only", shared)
    task = read_task(config)
    trainer = assemble(config, task, run.device).trainer
    torch.save(trainer.state_dict(), start := run_folder.parent / "start.pt")
    folder.mkdir(exist_ok=True)

    def accuracy(chosen: torch.Tensor) -> float:
        trainer.load_state_dict(torch.load(start, weights_only=True))
        trainer.training.training_indices = chosen.sort().values
        for _ in range(config.steps):
            trainer.step()
            trainer.training.run_callbacks()
        return 100 * float(
            (predict(trainer.training.classifier, trainer.training.target).classes == task.target_labels.numpy()).mean()
        )

    results = {"all": accuracy(torch.arange(len(task.source)))}
    for measure, importance_of in MEASURES.items():
        importance = importance_of(run, task.source, task.labels, task.target)
        for strategy, fraction in product(STRATEGIES, FRACTIONS):
            chosen = STRATEGIES[strategy](importance, task.labels, round(fraction * len(task.source)))
            results[json.dumps([measure, strategy, fraction])] = accuracy(chosen)
    return results


def main() -> None:
    arguments = office_parser(__doc__).parse_args()
    folders = {cell: arguments.out / "{}-{}".format(*cell) for cell in product(arguments.tasks, arguments.seeds)}
    heads = {cell: remembered(folder, compare_heads, arguments, *cell) for cell, folder in folders.items()}
    rows = [
        [
            model,
            *(mean([heads[task, seed][model] for seed in arguments.seeds], "accuracy") for task in arguments.tasks),
            *(mean([found[model] for found in heads.values()], key) for key in ("accuracy", "half", "tenth", "area")),
        ]
        for model in MODELS
    ]
    print_table(["", *task_names(arguments.tasks), "Mean", "50% rejected", "90% rejected", "Area"], rows)

    from_amazon = [folder for (task, _), folder in folders.items() if task[0] == "A"]
    if selections := [remembered(f / "selection", compare_selections, f / "memory") for f in from_amazon]:
        rows = [
            [measure]
            + [
                " / ".join(f"{mean(selections, json.dumps([measure, name, fraction])):.1f}" for name in STRATEGIES)
                for fraction in FRACTIONS
            ]
            for measure in MEASURES
        ]
        print_table([" / ".join(STRATEGIES), *(f"{fraction:.0%} of Amazon" for fraction in FRACTIONS)], rows)
        print(f"All of Amazon: {mean(selections, 'all'):.1f}")
    print_hardware()


if __name__ == "__main__":
    main()
