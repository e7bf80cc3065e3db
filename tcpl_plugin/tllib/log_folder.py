"""A script's log folder. What it holds is replaced only on request, and only by a training that has ended."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from tcpl_plugin.runs import settings
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.tllib.epochs import RESUME_FILE, holds_checkpoints
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.signals import uninterrupted


class LogFolder:
    """`head` is None for a script that keeps its own classifier, whose folder does not become a run."""

    def __init__(self, path: Path, head: str | None) -> None:
        self.run, self.head = RunFolder(path.absolute()), head
        self._final, self._staged = self.run.path / "checkpoints", self.run.path / "checkpoints-new"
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
