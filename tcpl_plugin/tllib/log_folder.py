"""Making a script's log folder a run, from its `latest` checkpoint: `best` was chosen by the target's labels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tcpl_plugin.evaluation.verdict import in_words
from tcpl_plugin.runs import settings
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.tllib.saving import save_run
from tcpl_plugin.utils.errors import TcplError


@contextmanager
def becoming_a_run(
    flags: dict[str, Any], head: str | None, weights: Path | None, trained: Callable[[], Any]
) -> Iterator[None]:
    """Around a script's `main`. `head` is None for a script that keeps its classifier, and `trained` gives ours."""
    folder, trains = RunFolder(Path(flags.get("log", ".")).absolute()), flags.get("phase", "train") == "train"
    latest = folder.path / "checkpoints" / "latest.pth"
    if not (trains and head):
        if folder.model.is_file() and (stored := settings.stored(folder.config).head) != head:
            fix = "Give the baseline another --log." if trains else "Give the same options."
            raise TcplError(f"The checkpoints in {folder.path} were trained with --head {stored}. {fix}")
        yield
        return
    # A script writes over its own earlier logs, but a run of `tcpl train` is not the script's to replace.
    with folder.writing(latest.is_file() and not folder.checkpoint.exists(), [weights]):
        yield
        if (classifier := trained()) is None or not (attachment := classifier._attachment).has_started:
            raise TcplError("The script took no training step with our classifier, so there is no run to write.")
        if attachment.data.preprocessing is None:
            folder.clear()
            return
        classifier.eval().load_state_dict(torch.load(latest, weights_only=True))
        metrics = save_run(attachment, attachment.data, folder, flags["arch"])
    names = {"target_accuracy": "latest_acc1", "target_h_score": "latest_h_score"}
    figures = [f"; {name} = {metrics[key]:.1f}" for key, name in names.items() if metrics.get(key) is not None]
    print(f"tcpl: {folder.path} is now a run{''.join(figures)}\n{in_words(metrics, folder.path)}")
