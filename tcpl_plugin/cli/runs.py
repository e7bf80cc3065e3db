"""The commands that use a stored run."""

import json
import shlex
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from tcpl_plugin.cli.arguments import add_machine, add_run, given_reading, open_run
from tcpl_plugin.compare.rank import rank_runs
from tcpl_plugin.evaluation.verdict import in_words
from tcpl_plugin.runs.audit import SAMPLE, SECOND_BACKBONE, audit
from tcpl_plugin.runs.cases import explain
from tcpl_plugin.runs.export import export, image_contents
from tcpl_plugin.runs.figure import SEARCHED_IMAGES, figure
from tcpl_plugin.runs.prune import prune
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.runs.run import Run, write_predictions
from tcpl_plugin.runs.select import MEASURES, STRATEGIES, select
from tcpl_plugin.runs.suggest import suggest
from tcpl_plugin.utils.outputs import Output


def add_predict_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.csv")
    parser.add_argument("--reject-below", type=float, metavar="C", help="reject answers with a lower confidence")
    parser.add_argument("--reject-rate", type=float, metavar="F", help="reject this share, the least certain first")
    parser.add_argument(
        "--least-accuracy",
        type=float,
        metavar="A",
        help="reject so that the accepted answers are this accurate, with 90%% confidence; needs --labels",
    )
    parser.add_argument(
        "--labels", type=Path, nargs="+", action="extend", metavar="DATA", help="a filled-in `suggest --random` file"
    )


def run_predict(arguments: Namespace) -> None:
    stored = open_run(arguments)
    output = Output("predict", [arguments.data, *(arguments.labels or ()), *stored.inputs()])
    output.check(arguments.out)
    choices = {name: getattr(arguments, name) for name in ("reject_below", "reject_rate", "least_accuracy", "labels")}
    predictions = Run(stored).predict(arguments.data, **choices)
    write_predictions(predictions, arguments.out, output)
    accepted = [item.confidence for item in predictions if not item.rejected]
    print(f"{len(predictions)} predictions, {len(predictions) - len(accepted)} rejected: {arguments.out}")
    if arguments.least_accuracy and accepted:
        print(
            f"{len(accepted) / len(predictions):.0%} are accepted, those with a confidence of {min(accepted):.4f} or "
            f"more. With 90% confidence, at least {100 * arguments.least_accuracy:g}% of such answers are right."
        )


def add_evaluate_arguments(parser: ArgumentParser) -> None:
    add_run(parser)


def run_evaluate(arguments: Namespace) -> None:
    result = Run(open_run(arguments)).evaluate(arguments.data)
    print(json.dumps(result, indent=2))
    print(in_words(result), file=sys.stderr)


def add_explain_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets index.html and explanations.json")
    parser.add_argument(
        "--why-not", nargs="+", action="extend", default=[], metavar="CLASS", help="show these classes' evidence too"
    )


def run_explain(arguments: Namespace) -> None:
    explanations = explain(open_run(arguments), arguments.data, out=arguments.out, why_not=arguments.why_not)
    print(f"{len(explanations)} explanations: {arguments.out / 'index.html'}")


def add_figure_arguments(parser: ArgumentParser) -> None:
    add_run(parser, with_data=False)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .pdf, .png or .svg file")
    parser.add_argument(
        "--classes",
        nargs="+",
        action="extend",
        default=[],
        metavar="CLASS",
        help="by default, the first that fit a page",
    )
    parser.add_argument("--source", type=Path, metavar="DATA", help="the run's source, if it has moved")
    parser.add_argument("--target", type=Path, metavar="DATA", help="images in place of the run's target")
    parser.add_argument(
        "--sample", type=int, default=SEARCHED_IMAGES, help=f"the most images of a domain to search [{SEARCHED_IMAGES}]"
    )


def run_figure(arguments: Namespace) -> None:
    figure(
        open_run(arguments),
        arguments.classes,
        out=arguments.out,
        source=arguments.source,
        target=arguments.target,
        sample=arguments.sample,
    )
    print(f"Figure: {arguments.out}")


def add_suggest_arguments(parser: ArgumentParser) -> None:
    add_run(parser, with_data=False)
    parser.add_argument("--count", type=int, required=True, metavar="N", help="how many images")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.csv", help="FILE.html is written beside it")
    draws = parser.add_mutually_exclusive_group()
    for draw, purpose in {
        "changed": "a random sample of the answers that adapting changed, to learn whether it helped",
        "random": "a random sample of the target, to measure accuracy or to back --least-accuracy",
    }.items():
        draws.add_argument(f"--{draw}", dest="draw", action="store_const", const=draw, default="useful", help=purpose)
    several: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "metavar": "DATA"}
    parser.add_argument("--target", **several, help="by default, the run's target")
    parser.add_argument("--labels", **several, default=[], help="pass over these images too")


def run_suggest(arguments: Namespace) -> None:
    choices = {name: getattr(arguments, name) for name in ("target", "labels", "draw")}
    count = suggest(open_run(arguments), arguments.count, arguments.out, **choices)
    folder, sheet = (shlex.quote(str(path)) for path in (arguments.run, arguments.out))
    is_to_teach = arguments.draw == "useful"
    command = f"train --from {folder} --labels {sheet} --out NEW" if is_to_teach else f"evaluate {folder} {sheet}"
    print(
        f"{count} images to label. Open {arguments.out.with_suffix('.html')}, label them, press Save, and run the "
        f"command that it shows.\nOr fill in the `label` column of {arguments.out}, and run: tcpl {command}"
    )


def add_audit_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--sample", type=int, default=SAMPLE, metavar="N", help="how many of the images to use")
    parser.add_argument("--source", type=Path, nargs="+", metavar="DATA", help="the run's source, if it has moved")
    parser.add_argument(
        "--second-backbone", default=SECOND_BACKBONE, metavar="NAME", help="a model that judges nearness too, or none"
    )


def run_audit(arguments: Namespace) -> None:
    second = None if arguments.second_backbone == "none" else arguments.second_backbone
    print(json.dumps(audit(open_run(arguments), arguments.data, arguments.sample, arguments.source, second), indent=2))


def add_prune_arguments(parser: ArgumentParser) -> None:
    add_run(parser, with_data=False)
    parser.add_argument("--out", type=Path, required=True, metavar="NEW_RUN", help="RUN itself is left untouched")
    parser.add_argument(
        "--units", nargs="+", default=[], metavar="CLASS:NUMBER", help="these examples, prototypes or slots"
    )
    parser.add_argument(
        "--images", nargs="+", default=[], type=Path, metavar="IMAGE", help="all evidence from these training images"
    )
    parser.add_argument("--fraction", type=float, default=0, metavar="F", help="the least used share of each class")
    parser.add_argument("--target", type=Path, metavar="DATA", help="the run's target, if it has moved")


def run_prune(arguments: Namespace) -> None:
    choices = {name: getattr(arguments, name) for name in ("units", "images", "fraction", "target")}
    print(json.dumps(prune(open_run(arguments), arguments.out, **choices), indent=2))


def add_select_arguments(parser: ArgumentParser) -> None:
    add_run(parser, with_data=False)
    parser.add_argument("--fraction", type=float, required=True, metavar="F", help="the share of the source to keep")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a list that tcpl and tllib both read")
    parser.add_argument("--measure", choices=MEASURES, help="by default idc for the memory head, else imagenet")
    parser.add_argument(
        "--strategy",
        choices=STRATEGIES,
        default="mixed",
        help="top has no quota for a class, proportional its share of the source, and mixed an even one",
    )
    parser.add_argument("--scores", type=Path, metavar="FILE.csv", help="also write every source image's importance")
    parser.add_argument("--source", type=Path, nargs="+", metavar="DATA", help="the run's source, if it has moved")
    parser.add_argument("--target", type=Path, metavar="DATA", help="the run's target, if it has moved")


def run_select(arguments: Namespace) -> None:
    choices = {name: getattr(arguments, name) for name in ("measure", "strategy", "source", "target", "scores")}
    print(f"{select(open_run(arguments), arguments.fraction, arguments.out, **choices)} images: {arguments.out}")


def add_rank_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    parser.add_argument(
        "--labels",
        "--target",
        dest="target",
        type=Path,
        action="append",
        metavar="DATA",
        help="labelled images, such as a filled-in `suggest --random` file; by default the first run's test or target",
    )
    add_machine(parser)


def run_rank(arguments: Namespace) -> None:
    choices = {name: getattr(arguments, name) for name in ("runs", "target", "device", "data_root", "skip_bad")}
    print(json.dumps(rank_runs(**choices, **given_reading(arguments)), indent=2))


def add_export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.onnx")


def run_export(arguments: Namespace) -> None:
    stored = StoredRun(arguments.run, "cpu")
    model, *weights = export(stored, arguments.out)
    print(f"Model: {model}")
    for file in weights:
        print(f"Its weights are too large for one file, and are in {file}. Keep the two together, under these names.")
    print(image_contents(stored))
