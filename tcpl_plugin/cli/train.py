"""The commands that start from images: `train`, `check` and `demo`."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from tcpl_plugin.cli.arguments import add_settings, given_settings
from tcpl_plugin.config.recipes import DEFAULT_RECIPE, recipe_names, shipped
from tcpl_plugin.config.settings import DATA_KEYS
from tcpl_plugin.evaluation.verdict import in_words
from tcpl_plugin.runs.request import read_request, resolve_request


def add_train_arguments(parser: ArgumentParser) -> None:
    parser.usage = "tcpl train --source DATA --target DATA --out RUN [--recipe NAME|FILE] [settings]"
    parser.epilog = (
        f"Flags override the recipe. The values in brackets are those of the default recipe, {DEFAULT_RECIPE}. "
        "With --freeze-backbone, every recipe takes one shorter schedule."
    )
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the folder to write")
    parser.add_argument("--recipe", metavar="NAME|FILE", help=f"a YAML file, or one of {', '.join(recipe_names())}")
    parser.add_argument("--resume", action="store_true", help="go on from RUN's checkpoint, if it has one")
    parser.add_argument("--overwrite", action="store_true", help="discard the run that RUN holds")
    add_settings(parser, defaults=shipped(DEFAULT_RECIPE))


def run_train(arguments: Namespace) -> None:
    from tcpl_plugin.runs.train import train  # which --help need not wait for

    metrics = train(
        out=arguments.out,
        recipe=arguments.recipe,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
        **given_settings(arguments),
    )
    if not metrics:  # under torchrun, only the first process has them
        return
    for role in ("target", "test"):
        accuracy = metrics.get(f"{role}_accuracy")
        if accuracy is not None:
            by_class = metrics[f"{role}_class_accuracy"]
            print(f"{role.title()} accuracy: {accuracy:.1f}% (mean of classes {by_class:.1f}%)")
    held = metrics["images_held"]
    print(f"Run: {arguments.out}. It holds small copies of {held:,} of your images, beside those in its report.")
    pruned = metrics["pruned_from_source"]
    if pruned:
        print(f"{pruned:,} pruned images were left out of the source.")
    suspects = metrics["suspect_labels"]
    if suspects:
        print(f"{len(suspects):,} source images may be mislabelled: see suspect_labels in metrics.json.")
    print(in_words(metrics, arguments.out))


def add_check_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--recipe", metavar="FILE", help="a recipe to check too")
    add_settings(parser, lambda key: key in DATA_KEYS)


def run_check(arguments: Namespace) -> None:
    settings = given_settings(arguments)
    task = read_request(*resolve_request(arguments.recipe, settings), settings)
    counts = [Column(title, justify="right") for title in ("source", "target")]
    table = Table(Column("class", overflow="fold"), *counts, box=None, pad_edge=False)
    for name, in_source, in_target in [*task.class_counts(), ("(all)", len(task.source), len(task.target))]:
        table.add_row(name, str(in_source), str(in_target))
    Console(markup=False, emoji=False, highlight=False).print(table)


def add_demo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the folder to write")
    parser.add_argument("--overwrite", action="store_true", help="discard the run that RUN holds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def run_demo(arguments: Namespace) -> None:
    from tcpl_plugin.runs.demo import demo  # which `check` and --help need not wait for

    result = demo(arguments.out, seed=arguments.seed, device=arguments.device, overwrite=arguments.overwrite)
    next_command = ["tcpl", "explain", arguments.out, result.target / "3", "--out", arguments.out / "threes"]
    print("Accuracy on handwritten digits, with labels for printed ones only:")
    print(f"  CDAN                                         {result.plain_accuracy:.1f}%")
    print(f"  CDAN with prototypes and the pseudo-labeler  {result.our_accuracy:.1f}%")
    print(f"Report: {result.report}")
    print(f"Explanations: {result.explanations}")
    print(f"Next: {shlex.join(map(str, next_command))}")
