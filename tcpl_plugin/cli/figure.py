"""`tcpl figure`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tcpl_plugin.cli.arguments import add_run, open_run
from tcpl_plugin.runs.pages.matches import SAMPLE, figure


def add_arguments(parser: ArgumentParser) -> None:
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
    parser.add_argument("--sample", type=int, default=SAMPLE, help=f"the most images of a domain to search [{SAMPLE}]")


def run(arguments: Namespace) -> None:
    figure(
        open_run(arguments),
        arguments.classes,
        out=arguments.out,
        source=arguments.source,
        target=arguments.target,
        sample=arguments.sample,
    )
    print(f"Figure: {arguments.out}")
