"""Running one of tllib's scripts from its own, unmodified file."""

import ast
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from tcpl_plugin.tllib.hooks import Hooks, Launch
from tcpl_plugin.tllib.patches import register
from tcpl_plugin.tllib.scripts import launcher_settings, own_alignments, refusal
from tcpl_plugin.utils.errors import TcplError, flags_spelt
from tcpl_plugin.utils.progress import drawing_on

EXAMPLES = Path("examples", "domain_adaptation", "image_classification")
SCRIPT_FLAGS = {"--steps": "--epochs", "--optimizer.lr": "--lr", "--backbone": "-a", "--out": "--log"}


def run_script(
    script: Path,
    arguments: Sequence[str],
    settings: dict[str, Any],
    recipe: str | None = None,
    device: torch.device | None = None,
    *,
    fast: bool | None = None,
    resume: bool = False,
    overwrite: bool = False,
) -> None:
    """Run the script's definitions, swap some of its names for ours, then run its `__main__` block.

    It runs in this process, so it has the heads, losses and labelers that are registered here. By default it is
    `fast` if there is any setting or recipe.
    """
    if not script.is_file():
        raise TcplError(f"The script {script} does not exist. Give its path in your tllib checkout.")
    if resume and overwrite:
        raise TcplError("--resume goes on with a training and --overwrite replaces it. Give only one of them.")
    script = script.resolve()
    fast = bool(settings or recipe) if fast is None else fast
    options = [
        f"--{key.replace('_', '-')}={value}"
        for key, value in ({"recipe": recipe} | settings).items()
        if value is not None
    ]
    options.append(f"--fast={'on' if fast else 'off'}")
    method = launcher_settings(settings, recipe, own_alignments(script))
    hooks = Hooks(Launch(script, list(arguments), method, options, fast, resume, overwrite))
    try:
        statements = ast.parse(script.read_bytes(), str(script)).body
    except SyntaxError as error:
        raise TcplError(f"{script} is not a Python script: {error}") from error
    split = next((index for index, statement in enumerate(statements) if _is_main_block(statement)), None)
    if split is None and hooks.swaps:
        raise refusal(script.name, "it has no `if __name__ == '__main__'` block")
    # Our own module stays sys.modules["__main__"], so that spawned workers do not import the script.
    names: dict[str, Any] = {"__name__": "__main__", "__file__": str(script)}
    with _as_its_own_process(script, arguments), drawing_on(sys.stderr):  # which the script sends to its log
        register()
        try:
            exec(compile(ast.Module(statements[:split], []), script, "exec"), names)
        except ModuleNotFoundError as error:
            raise TcplError(f"{script.name} imports '{error.name}', which is not installed.") from error
        if split is not None:
            names |= {} if device is None else {"device": device}
            hooks.install(names)
            with flags_spelt(SCRIPT_FLAGS):
                exec(compile(ast.Module(statements[split:], []), script, "exec"), names)


@contextmanager
def _as_its_own_process(script: Path, arguments: Sequence[str]) -> Iterator[None]:
    """Give the script its arguments, import path and `utils`, and afterwards undo what scripts change."""
    cudnn, our_utils = torch.backends.cudnn, sys.modules.pop("utils", None)
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # so that its workers leave no __pycache__ in the checkout either
    start: dict[str, Any] = {"argv": [str(script), *arguments], "path": [*map(str, _import_folders(script)), *sys.path]}
    switches = cudnn.benchmark, cudnn.deterministic
    try:
        with patch.multiple(sys, **start, dont_write_bytecode=True, stdout=sys.stdout, stderr=sys.stderr):
            yield
    finally:
        cudnn.benchmark, cudnn.deterministic = switches
        sys.modules.pop("utils", None)
        sys.modules.update({"utils": our_utils} if our_utils else {})


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _import_folders(script: Path) -> list[Path]:
    """The checkout is the folder above the script that holds tllib, or for a copy kept elsewhere, TLLIB_CHECKOUT."""
    candidates = [*script.parents, *map(Path, filter(None, [os.environ.get("TLLIB_CHECKOUT")]))]
    checkout = next((folder for folder in candidates if (folder / "tllib" / "__init__.py").is_file()), None)
    return [script.parent] + ([checkout, checkout / EXAMPLES] if checkout else [])
