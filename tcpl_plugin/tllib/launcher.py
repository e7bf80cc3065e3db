"""Running one of tllib's scripts from its own, unmodified file."""

import argparse
import ast
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from tcpl_plugin.tllib.hooks import Hooks
from tcpl_plugin.tllib.registration import register
from tcpl_plugin.tllib.scripts import obstacle
from tcpl_plugin.utils.errors import TcplError, flags_spelt, suggestion

EXAMPLES = Path("examples", "domain_adaptation", "image_classification")
SCRIPT_FLAGS = {"--steps": "--epochs", "--optimizer.lr": "--lr", "--backbone": "-a", "--out": "--log"}
MOST_CHOICES_LISTED = 50


def run_script(script: Path, arguments: Sequence[str], settings: dict[str, Any]) -> None:
    """Run the script's definitions, swap some of its names for ours, then run its `__main__` block."""
    if not script.is_file():
        raise TcplError(f"The script {script} does not exist. Give its path in your tllib checkout.")
    hooks, script = Hooks(script.name, settings), script.resolve()
    try:
        statements = (tree := ast.parse(script.read_bytes(), str(script))).body
    except SyntaxError as error:
        raise TcplError(f"{script} is not a Python script: {error}") from error
    split = next((index for index, statement in enumerate(statements) if _is_main_block(statement)), None)
    if split is None and hooks.swaps_classifier:
        raise hooks.refusal("it has no `if __name__ == '__main__'` block")
    if hooks.swaps_classifier and (reason := obstacle(tree)):
        raise hooks.refusal(reason)
    _prepare_imports(script)
    register()
    # Our own module stays sys.modules["__main__"], so that spawned workers do not import the script.
    names: dict[str, Any] = {"__name__": "__main__", "__file__": str(script)}
    sys.argv, streams = [str(script), *arguments], (sys.stdout, sys.stderr)
    try:
        exec(compile(ast.Module(statements[:split], []), script, "exec"), names)
        if split is not None:
            hooks.install(names)
            with flags_spelt(SCRIPT_FLAGS), _short_choices():
                exec(compile(ast.Module(statements[split:], []), script, "exec"), names)
    finally:
        sys.stdout, sys.stderr = streams
    hooks.check_acted()


@contextmanager
def _short_choices() -> Iterator[None]:
    """At a mistyped backbone, argparse would list thousands."""
    fail = argparse.ArgumentParser.error

    def error(parser: argparse.ArgumentParser, message: str) -> NoReturn:
        wrong = re.fullmatch(r"(.*invalid choice: '(.*?)').*?\(choose from (.*)\)", message)
        if wrong and len(choices := wrong[3].replace("'", "").split(", ")) > MOST_CHOICES_LISTED:
            message = f"{wrong[1]}.{suggestion(wrong[2], choices)} The script's --help lists them all."
        fail(parser, message)

    argparse.ArgumentParser.error = error  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        argparse.ArgumentParser.error = fail  # type: ignore[method-assign]


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _prepare_imports(script: Path) -> None:
    """The checkout is the folder above the script that holds tllib, or for a copy kept elsewhere, TLLIB_CHECKOUT."""
    candidates = [*script.parents, *map(Path, filter(None, [os.environ.get("TLLIB_CHECKOUT")]))]
    checkout = next((folder for folder in candidates if (folder / "tllib" / "__init__.py").is_file()), None)
    sys.path[:0] = map(str, [script.parent] + ([checkout, checkout / EXAMPLES] if checkout else []))
    # Leave no __pycache__ in the checkout, from here or from a worker.
    sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
