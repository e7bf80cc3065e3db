"""A script's epochs, with all that `--resume` needs to go on after the last one.

The scripts keep only the classifier's weights, and always start at epoch 0. So the state of all that their `train`
function is given is stored beside `latest.pth`, and a resumed script runs through its finished epochs without work.
"""

import io
import random
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from tcpl_plugin.runs import settings
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.records import load_checkpoint
from tcpl_plugin.runs.settings import check_unchanged
from tcpl_plugin.tllib.batches import Batches
from tcpl_plugin.utils import FORMAT
from tcpl_plugin.utils.errors import TcplError, diverged
from tcpl_plugin.utils.files import replacing, uninterrupted

RESUME_FILE = "resume.pt"
MOST_NEW_IMAGES = 0.1
"""The share of a resumed script's images that may be new, such as files that were repaired."""


def holds_checkpoints(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("latest.pth", "best.pth", RESUME_FILE))


class Epochs:
    """`train`, `validate` and the two functions that write checkpoints each wrap the script's own.

    Args:
        folder: Where the script's checkpoints go.
        identity: What a resumed script must share with the first.
        resume: Go on from the state in `folder`, if there is one.
    """

    def __init__(self, folder: Path, identity: dict[str, Any], resume: bool) -> None:
        self.folder, self.identity, self.file = folder, identity, folder / RESUME_FILE
        self.stored = load_checkpoint(self.file) if resume and self.file.exists() else {}
        if self.stored:
            check_unchanged(self.stored["identity"], identity, folder.parent)
        elif resume and holds_checkpoints(folder):
            raise TcplError(
                f"{folder} has no {RESUME_FILE}, so its training cannot go on. Start again with --overwrite."
            )
        self.accuracies: list[float] = self.stored.get("accuracies", [])
        self.resumed_epochs, self.epoch = len(self.accuracies), 0
        self._parts: tuple[Any, ...] = ()
        self._validations: list[tuple[Callable[..., float], Any, nn.Module, tuple[Any, ...]]] = []
        self._awaits_validation = False
        self._images: dict[str, Tensor] = self.stored.get("images", {})

    def check_images(self, role: str, images: Tensor) -> None:
        """`images` has a number for each. A dataset may move or lose some, but must not be another one."""
        is_new = ~torch.isin(images, self._images.setdefault(role, images))
        if is_new.sum() > MOST_NEW_IMAGES * len(images):
            raise TcplError(
                f"{self.folder.parent} was trained on other data: {is_new.sum()} of the {role}'s {len(images)} "
                "images are new or relabelled. Give it the same data, or choose another --log."
            )

    def train(self, train: Callable[..., None], *parts: Any) -> None:
        self._parts, self._awaits_validation = parts, True
        self.epoch += 1
        if self.epoch <= self.resumed_epochs:
            if self.epoch == 1:
                self._restore()
            return
        modules = nn.ModuleList(part for part in parts if isinstance(part, nn.Module))
        with ExitStack() as hooks:
            for layer in modules.modules():
                if isinstance(layer, nn.Sigmoid):  # a discriminator's, whose NaN would crash the script's loss
                    hooks.enter_context(layer.register_forward_hook(_check_finite))
            train(*parts)
        if not all(weight.isfinite().all() for weight in modules.parameters()):
            raise diverged(f"The weights stopped being finite in epoch {self.epoch - 1}")

    def validate(self, validate: Callable[..., float], loader: Any, model: nn.Module, *others: Any) -> float:
        self._validations = [*self._validations[-1:], (validate, loader, model, others)]
        ends_epoch, self._awaits_validation = self._awaits_validation, False
        if ends_epoch and self.epoch <= self.resumed_epochs:
            return self.accuracies[self.epoch - 1]
        accuracy = validate(loader, model, *others)
        if ends_epoch:
            self.accuracies.append(float(accuracy))
        return accuracy

    @contextmanager
    def writing_whole_files(self) -> Iterator[None]:
        """A checkpoint replaces the last one only once it is whole."""
        save, copy = torch.save, shutil.copy

        def write(state: Any, file: Path) -> None:
            with replacing(file) as partial, partial.open("wb") as stream:
                try:
                    save(state, stream)
                except RuntimeError as error:  # which is how torch reports a failed write
                    raise TcplError(
                        f"Could not write {file}; is the disk full? Make room, and add --resume."
                    ) from error

        def save_checkpoint(state: Any, file: Any, *others: Any, **named: Any) -> None:
            if not self._holds(file):
                save(state, file, *others, **named)
            elif Path(file).name != "latest.pth":
                write(state, Path(file))
            elif self.epoch >= self.resumed_epochs:
                write(state, Path(file))
                if self.epoch > self.resumed_epochs:
                    write(self._state(), self.file)

        def copy_checkpoint(source: Any, file: Any, **named: Any) -> Any:
            if not self._holds(file):
                return copy(source, file, **named)
            if self.epoch >= self.resumed_epochs:  # the last stored epoch may have been killed before its copy
                with replacing(Path(file)) as partial:
                    copy(source, partial)
            return file

        with patch("torch.save", save_checkpoint), patch("shutil.copy", copy_checkpoint):
            yield

    def load_latest(self) -> None:
        """The script ends with its `best` weights, which the target's labels chose."""
        self._validations[-1][2].load_state_dict(torch.load(self.folder / "latest.pth", "cpu", weights_only=True))

    def test_accuracy(self) -> float:
        """The script's own figure for the weights that `load_latest` gave it, on the split that it tested last."""
        (_, validated, *_), (validate, tested, model, others) = self._validations
        if validated.dataset is tested.dataset:
            return self.accuracies[-1]
        with redirect_stdout(io.StringIO()):
            return float(validate(tested, model, *others))

    @property
    def has_ended(self) -> bool:
        """Whether the script has trained, and then tested."""
        return bool(self.accuracies) and len(self._validations) == 2

    def _holds(self, file: Any) -> bool:
        return isinstance(file, str | Path) and Path(file).absolute().parent == self.folder

    def _state(self) -> dict[str, Any]:
        generators = [random.getstate(), torch.get_rng_state(), torch.cuda.get_rng_state_all()]
        state = {"format": FORMAT, "identity": self.identity, "accuracies": self.accuracies, "generators": generators}
        return state | {"images": self._images, "parts": [_state_of(part) for part in self._parts]}

    def _restore(self) -> None:
        for part, state in zip(self._parts, self.stored.pop("parts"), strict=True):
            _load_into(part, state)
        python, cpu, gpus = self.stored["generators"]
        random.setstate(python)
        torch.set_rng_state(cpu)
        torch.cuda.set_rng_state_all(gpus[: torch.cuda.device_count()])


def _check_finite(layer: nn.Module, inputs: Any, output: Tensor) -> None:
    if output.isnan().any():
        raise diverged("The loss diverged, and stopped being finite")


def _keepers(part: Any) -> list[Any]:
    """What keeps state in plain attributes: tllib's gradient reversal, CDAN's random matrices, and our iterators."""
    members = part.modules() if isinstance(part, nn.Module) else [part]
    return [one for one in members if type(one).__module__.startswith("tllib.") or isinstance(one, Batches)]


def _attachment_of(part: Any) -> Any:
    return getattr(getattr(part, "module", part), "attachment", None)


def _state_of(part: Any) -> dict[str, Any]:
    attributes = [
        {name: value for name, value in vars(keeper).items() if type(value) in (int, Tensor)}
        for keeper in _keepers(part)
    ]
    state = {"attributes": attributes, "state_dict": part.state_dict() if hasattr(part, "state_dict") else None}
    attachment = _attachment_of(part)
    if attachment is not None:
        state["history"] = attachment.history()
    return state


def _load_into(part: Any, state: dict[str, Any]) -> None:
    if state["state_dict"] is not None:
        part.load_state_dict(state["state_dict"])
    for keeper, attributes in zip(_keepers(part), state["attributes"], strict=True):
        for name, value in attributes.items():
            present = getattr(keeper, name, None)
            vars(keeper)[name] = value.to(present.device) if isinstance(present, Tensor) else value
    if "history" in state:
        _attachment_of(part).resume(state["history"])


class LogFolder:
    """`head` is None for a script that keeps its own classifier, whose folder does not become a run."""

    def __init__(self, path: Path, head: str | None) -> None:
        self.run, self.head = RunFolder(path.absolute()), head
        self._final = self.run.path / "checkpoints"
        self._staged = self.run.path / "checkpoints-new"
        self.checkpoints = self._final
        """Where the script writes. While it replaces an earlier training, that is a folder of its own."""

    def check_head(self, advice: str) -> None:
        if self.run.model.is_file() and (stored := settings.stored(self.run.config).head) != self.head:
            raise TcplError(f"The checkpoints in {self.run.path} were trained with --head {stored}. {advice}")

    @contextmanager
    def training(self, resume: bool, overwrite: bool, weights: Path | None) -> Iterator[None]:
        if self.head is None:
            self.check_head("Give the baseline another --log.")
        # A run of `tcpl train` is not a script's to replace.
        holding = self.run.writing(not self.run.checkpoint.exists(), [weights]) if self.head else nullcontext()
        with holding:
            is_taken = self.run.model.exists() or holds_checkpoints(self._final)
            if is_taken and not (resume or overwrite):
                raise TcplError(
                    f"{self.run.path} holds a training already. Choose another --log, or put --resume or --overwrite "
                    "before the `--`."
                )
            if overwrite or not (self._staged / RESUME_FILE).exists():  # or it was killed in its first epoch
                shutil.rmtree(self._staged, ignore_errors=True)
            if is_taken and (overwrite or self._staged.exists()):
                self.checkpoints = self._staged
                self._staged.mkdir(exist_ok=True)
            elif resume and self.run.model.exists() and not (self._final / RESUME_FILE).exists():
                raise TcplError(
                    f"{self.run.path} is finished, and has no checkpoint to resume. Use it, or --overwrite."
                )
            try:
                yield
            except BaseException:
                with suppress(OSError):  # if it is empty, there is no new training to resume
                    self._staged.rmdir()
                raise
            if self.checkpoints == self._staged:
                self._replace_checkpoints()

    def _replace_checkpoints(self) -> None:
        """The resume file goes last, so that `--resume` can finish the job."""
        with uninterrupted():
            for file in sorted(self._staged.iterdir(), key=lambda file: file.name == RESUME_FILE):
                file.replace(self._final / file.name)
            self._staged.rmdir()
