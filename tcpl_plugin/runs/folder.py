"""The files of a run, and the rules for writing them."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tcpl_plugin.runs.migrate import migrate
from tcpl_plugin.utils.errors import TcplError, damaged, flag
from tcpl_plugin.utils.files import naming_a_full_disk
from tcpl_plugin.utils.outputs import PAGE_PICTURES, Output

LOCK_NAME = ".tcpl-lock"
CONFIG_HEADING = "# The settings of a tcpl run. This file is also a recipe."
_WRITTEN_LATER = (
    *("tcpl-*.csv", "labels/labels.json", "evidence/paths.json", "evidence/digests.json"),
    *("evidence/source-*.jpg", "evidence/target-*.jpg"),
    *("report/index.html", "report/gallery*.html", f"report/{PAGE_PICTURES}/*g"),
)
RUN_OUTPUT = Output("run")
"""Writes a run's files, within `RunFolder.writing`."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def model(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def log(self) -> Path:
        return self.path / "log.jsonl"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.json"

    @property
    def evidence(self) -> Path:
        return self.path / "evidence"

    @property
    def source_features(self) -> Path:
        return self.evidence / "source-features.safetensors"

    @property
    def target_record(self) -> Path:
        return self.evidence / "target.json"

    @property
    def labels(self) -> Path:
        return self.path / "labels" / "labels.json"

    @property
    def is_run(self) -> bool:
        return self.model.is_file() or self.checkpoint.is_file() or self.labels.is_file()

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def report(self) -> Path:
        return self.path / "report" / "index.html"

    def snapshot(self, step: int) -> "RunFolder":
        return RunFolder(self.path / "snapshots" / f"{step:07}")

    def snapshots(self) -> list[Path]:
        """The earliest first."""
        return sorted(model.parent for model in self.path.glob(f"snapshots/*/{self.model.name}"))

    def read_log(self) -> list[dict[str, Any]]:
        try:
            return [json.loads(line) for line in self.log.read_bytes().splitlines()] if self.log.exists() else []
        except ValueError as error:
            raise damaged(self.log) from error

    def write_log(self, records: list[dict[str, Any]]) -> None:
        RUN_OUTPUT.write_text(self.log, "".join(json.dumps(record) + "\n" for record in records))
        RUN_OUTPUT.mark_growing(self.log)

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
        RUN_OUTPUT.clear(*self._folders(), keep=keep)

    @contextmanager
    def writing(
        self, replace: bool = False, inputs: Collection[Path | None] = (), keep: Collection[Path] = (), advice: str = ""
    ) -> Iterator[None]:
        """Hold the folder against other processes, once it is clear that nothing is in a run's way but `keep`.

        Without `replace`, a run that is here already is in the way, and `advice` says how to ask for its place.
        """
        if self.path.exists() and not self.path.is_dir():
            raise TcplError(f"{self.path} is a file. Give {flag('--out')} a folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK_NAME)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise TcplError(
                f"Another process is writing {self.path}. Wait for it, or choose another {flag('--out')}."
            ) from None
        try:
            is_there = self.checkpoint.exists() or self.model.exists()
            if is_there and not replace and (self._has_our_config() or RUN_OUTPUT.files_in(self.path)):
                raise TcplError(f"{self.path} holds a run already. Choose another {flag('--out')}{advice}.")
            self._claim(keep)
            self._check_free(Output(RUN_OUTPUT.command, inputs), keep)
            yield
        finally:
            lock.release()

    def _check_free(self, output: Output, keep: Collection[Path]) -> None:
        files = [self.model, self.checkpoint, self.metrics, self.log, self.config]
        if not output.files_in(self.path):
            folders = [self.evidence, self.report.parent, self.snapshot(0).path.parent]
            if taken := [path for path in files + folders if path.exists() and path not in keep]:
                raise TcplError(
                    f"{taken[0]} is not part of a tcpl run, and is in its way. Choose another {flag('--out')}."
                )
        files += [self.report, self.evidence / "paths.json", self.source_features, self.target_record, self.labels]
        files += output.files_in(*self._folders())
        output.check(*(file for file in dict.fromkeys(files) if file not in keep))

    def _with_snapshots(self) -> list["RunFolder"]:
        return [self, *map(RunFolder, self.path.glob("snapshots/" + "[0-9]" * 7))]

    def _folders(self) -> list[Path]:
        """All in which a run has files, each before those inside it."""
        folders = [self.path, self.report.parent, self.report.parent / PAGE_PICTURES, self.snapshot(0).path.parent]
        folders += [self.tensorboard, self.labels.parent]
        return list(
            dict.fromkeys(folders + [path for run in self._with_snapshots() for path in (run.path, run.evidence)])
        )

    def _has_our_config(self) -> bool:
        return self.config.is_file() and self.config.read_bytes().startswith(CONFIG_HEADING.encode())

    def _claim(self, keep: Collection[Path]) -> None:
        """Put on the manifest the files that nobody edits, and all of a run that was copied without its manifest."""
        for run in self._with_snapshots():
            machine_files = [run.model, run.checkpoint, run.metrics, run.log]
            if listed := RUN_OUTPUT.files_in(run.path):
                RUN_OUTPUT.claim(file for file in machine_files if file in listed and file not in keep)
            elif run._has_our_config() and run.is_run:
                found = [file for pattern in _WRITTEN_LATER for file in run.path.glob(pattern)]
                RUN_OUTPUT.claim([run.config, *machine_files, run.source_features, run.target_record, *found])
