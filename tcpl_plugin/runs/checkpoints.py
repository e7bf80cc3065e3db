"""checkpoint.pt: all that --resume needs."""

import pickle
from pathlib import Path
from typing import Any

import torch

from tcpl_plugin.runs.folder import RUN_OUTPUT
from tcpl_plugin.runs.migrate import migrate
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.files import FullDiskError
from tcpl_plugin.utils.formats import FORMAT


def save_checkpoint(file: Path, state: dict[str, Any]) -> None:
    try:
        with RUN_OUTPUT.writing(file) as partial, partial.open("wb") as stream:
            torch.save({"format": FORMAT, **state}, stream)
    except (FullDiskError, OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        raise TcplError(
            f"Could not write {file}; is the disk full? An earlier checkpoint is still whole: "
            f"make room and add --resume. ({error})"
        ) from error


def load_checkpoint(file: Path) -> dict[str, Any]:
    try:
        state = torch.load(file, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, KeyError, pickle.UnpicklingError) as error:
        raise TcplError(
            f"{file} is damaged. Restore it from a copy, or delete it and start again with --overwrite."
        ) from error
    return migrate("checkpoint", state, file)
