"""The files of a run, and the rules for writing them."""

import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import filterfalse
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tcpl_plugin.runs.migrate import migrate
from tcpl_plugin.utils.errors import TcplError, damaged, flag
from tcpl_plugin.utils.files import naming_a_full_disk, uninterrupted
from tcpl_plugin.utils.outputs import PAGE_PICTURES, RECORD, Output

LOCK_NAME = ".tcpl-lock"
CONFIG_HEADING = "# The settings of a tcpl run. This file is also a recipe."
RUN_OUTPUT = Output("run")
"""Writes a run's files, within `RunFolder.writing`."""
_OTHER_FILES = (
    *("tcpl-*.csv", "evidence/digests.json", "evidence/source-*.jpg", "evidence/target-*.jpg"),
    *("report/gallery*.html", f"report/{PAGE_PICTURES}/*g"),
)


class RunFolder:
    """Where each file of a run lies. docs/runs.md says what they hold."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.model = path / "model.safetensors"
        self.checkpoint = path / "checkpoint.pt"
        self.log = path / "log.jsonl"
        self.metrics = path / "metrics.json"
        self.labels = path / "labels" / "labels.json"
        self.report = path / "report" / "index.html"
        self.evidence = path / "evidence"
        self.source_features = self.evidence / "source-features.safetensors"
        self.target_record = self.evidence / "target.json"
        self._aside = path / ".tcpl-replaced"
        self._folders = path, self.evidence, self.labels.parent, self.report.parent, self.report.parent / PAGE_PICTURES

    @property
    def is_run(self) -> bool:
        return self.model.is_file() or self.checkpoint.is_file() or self.labels.is_file()

    def read_log(self) -> list[dict[str, Any]]:
        try:
            return [json.loads(line) for line in self.log.read_bytes().splitlines()] if self.log.exists() else []
        except ValueError as error:
            raise damaged(self.log) from error

    def write_log(self, records: list[dict[str, Any]]) -> None:
        RUN_OUTPUT.write_text(self.log, "".join(json.dumps(record) + "\n" for record in records))
        RUN_OUTPUT.claim(self.log)

    def append_log(self, record: dict[str, Any]) -> None:
        with naming_a_full_disk(self.log), self.log.open("a", encoding="utf-8") as log:
            log.write(json.dumps(record) + "\n")

    def read_metrics(self) -> dict[str, Any]:
        try:
            return migrate("metrics", json.loads(self.metrics.read_bytes()), self.metrics)
        except (FileNotFoundError, json.JSONDecodeError, UnicodeError) as error:
            raise damaged(self.metrics) from error

    def clear(self, keep: Collection[Path] = ()) -> None:
        """Remove a run's own files and nothing else."""
        RUN_OUTPUT.clear(*self._folders, keep=keep)

    @contextmanager
    def replacing(self) -> Iterator[None]:
        """Within `writing`: set the run aside while the block writes another, and put it back if that fails."""
        if not self.model.exists():
            self.clear()
            yield
            return
        try:
            with uninterrupted(), naming_a_full_disk(self.path):
                files = RUN_OUTPUT.files_in(*self._folders)
                RUN_OUTPUT.check(*files)
                for manifest in (folder / RECORD for folder in self._folders if (folder / RECORD).exists()):
                    shutil.copy(manifest, self._place_aside(manifest))
                for file in dict.fromkeys([self.model, *files]):
                    file.replace(self._place_aside(file))
            yield
        except BaseException:
            self._put_back()
            raise
        with uninterrupted():
            (self._aside / self.model.name).unlink()
            shutil.rmtree(self._aside)

    def _place_aside(self, file: Path) -> Path:
        place = self._aside / file.relative_to(self.path)
        place.parent.mkdir(parents=True, exist_ok=True)
        return place

    def _put_back(self) -> None:
        """Undo a replacement that failed or was killed. The model goes aside first, and comes back last."""
        model = self._aside / self.model.name
        with uninterrupted():
            if model.exists():
                new = RUN_OUTPUT.files_in(*self._folders)
                for file in [*(file for file in self._aside.rglob("*") if file.is_file() and file != model), model]:
                    place = self.path / file.relative_to(self._aside)
                    place.parent.mkdir(parents=True, exist_ok=True)
                    file.replace(place)
                for file in set(new) - set(RUN_OUTPUT.files_in(*self._folders)):
                    file.unlink()
            shutil.rmtree(self._aside, ignore_errors=True)

    @contextmanager
    def writing(
        self, replace: bool = False, inputs: Collection[Path | None] = (), keep: Collection[Path] = (), advice: str = ""
    ) -> Iterator[None]:
        """Hold the folder against other processes, once it is clear that nothing is in a run's way but `keep`.

        Without `replace`, a run that is here already is in the way, and `advice` says how to ask for its place.
        """
        elsewhere = f"Choose another {flag('--out')}"
        if self.path.exists() and not self.path.is_dir():
            raise TcplError(f"{self.path} is a file. Give {flag('--out')} a folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                held.enter_context(FileLock(self.path / LOCK_NAME, timeout=0))
            except Timeout:
                raise TcplError(f"Another process is writing {self.path}. {elsewhere}, or wait for it.") from None
            self._put_back()
            unedited = [self.model, self.checkpoint, self.metrics, self.log]
            files = [*unedited, self.config, self.report, self.labels, self.source_features, self.target_record]
            files.append(self.evidence / "paths.json")
            listed = RUN_OUTPUT.files_in(self.path)
            if listed:
                ours = [file for file in unedited if file in listed]  # even if they have been damaged since
            elif self.is_run and self.config.is_file() and self.config.read_bytes().startswith(CONFIG_HEADING.encode()):
                ours = [*files, *(file for pattern in _OTHER_FILES for file in self.path.glob(pattern))]  # no manifest
            elif taken := [p for p in [*files, self.evidence, self.report.parent] if p.exists() and p not in keep]:
                raise TcplError(f"{taken[0]} is not part of a tcpl run, and is in its way. {elsewhere}.")
            else:
                ours = []
            if not replace and (self.checkpoint.exists() or self.model.exists()):
                raise TcplError(f"{self.path} holds a run already. {elsewhere}{advice}.")
            for file in filterfalse(RUN_OUTPUT.may_replace, filter(Path.is_file, ours)):
                RUN_OUTPUT.claim(file)
            files += RUN_OUTPUT.files_in(*self._folders)
            Output(RUN_OUTPUT.command, inputs).check(*(file for file in dict.fromkeys(files) if file not in keep))
            yield
