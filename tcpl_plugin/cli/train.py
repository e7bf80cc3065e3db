"""`tcpl train`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_settings, given_settings
from tcpl_plugin.config.recipes import DEFAULT_RECIPE, recipe_names, shipped
from tcpl_plugin.evaluation.verdict import in_words


def add_arguments(parser: ArgumentParser) -> None:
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


def run(arguments: Namespace) -> None:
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
        if (accuracy := metrics.get(f"{role}_accuracy")) is not None:
            by_class = metrics[f"{role}_class_accuracy"]
            print(f"{role.title()} accuracy: {accuracy:.1f}% (mean of classes {by_class:.1f}%)")
    print(f"Run: {arguments.out}. It holds small copies of {metrics['images_held']:,} of your images.")
    if pruned := metrics["pruned_from_source"]:
        print(f"{pruned:,} pruned images were left out of the source.")
    if suspects := metrics["suspect_labels"]:
        print(f"{len(suspects):,} source images may be mislabelled: see suspect_labels in metrics.json.")
    print(in_words(metrics, arguments.out))
