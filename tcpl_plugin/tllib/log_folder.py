"""Making a script's log folder a run, from its `latest` checkpoint: `best` was chosen by the target's labels."""

from argparse import Namespace

import torch

from tcpl_plugin.evaluation.verdict import in_words
from tcpl_plugin.runs import settings
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.tllib.classifiers import DropInClassifier
from tcpl_plugin.tllib.saving import listing, save_run
from tcpl_plugin.utils.errors import TcplError


def is_from_a_script(folder: RunFolder) -> bool:
    return (
        listing(folder, "source").exists() and (folder.path / "checkpoints").is_dir() and not folder.checkpoint.exists()
    )


def check_same_head(folder: RunFolder, head: str | None) -> None:
    if folder.model.is_file() and (trained := settings.stored(folder.config).head) != head:
        raise TcplError(f"The checkpoints in {folder.path} were trained with --head {trained}. Give the same options.")


def save_as_run(folder: RunFolder, classifier: DropInClassifier, arguments: Namespace) -> None:
    if (attachment := classifier._attachment) is None or not attachment.has_started:
        raise TcplError("The script took no training step with our classifier, so there is no run to write.")
    if attachment.data.preprocessing is None:
        raise TcplError(
            "The script's checkpoints are complete, but its log cannot become a run, because its validation transform "
            "does more than resize, crop the centre and normalise."
        )
    classifier.eval().load_state_dict(torch.load(folder.path / "checkpoints" / "latest.pth", weights_only=True))
    metrics = save_run(attachment, attachment.data, folder, arguments.arch)
    names = {"target_accuracy": "latest_acc1", "target_h_score": "latest_h_score"}
    figures = [f"; {name} = {metrics[key]:.1f}" for key, name in names.items() if metrics.get(key) is not None]
    print(f"tcpl: {folder.path} is now a run{''.join(figures)}")
    print(in_words(metrics, folder.path))
