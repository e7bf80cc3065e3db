"""The files of a run, and the rules for writing them."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tcpl_plugin.errors import TcplError
from tcpl_plugin.files import write_text

FORMAT = 1
LOCK_NAME = ".lock"
CONFIG_HEADING = "# The settings of a tcpl run. This file is also a recipe."


def check_format(found: object, file: Path) -> None:
    if not isinstance(found, int) or found < 1:
        raise TcplError(f"{file} is damaged, or was not written by tcpl: it has no format version.")
    if found > FORMAT:
        raise TcplError(f"{file} has format {found}, and this version reads up to {FORMAT}. Upgrade tcpl-plugin.")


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
    def report(self) -> Path:
        return self.path / "report" / "index.html"

    def snapshot(self, step: int) -> "RunFolder":
        return RunFolder(self.path / "snapshots" / f"{step:07}")

    def snapshots(self) -> list[Path]:
        """The earliest first."""
        return sorted(model.parent for model in self.path.glob(f"snapshots/*/{self.model.name}"))

    def read_log(self) -> list[dict[str, Any]]:
        lines = self.log.read_text(encoding="utf-8").splitlines() if self.log.exists() else []
        return [json.loads(line) for line in lines]

    def write_log(self, records: list[dict[str, Any]]) -> None:
        write_text(self.log, "".join(json.dumps(record) + "\n" for record in records))

    def append_log(self, record: dict[str, Any]) -> None:
        with self.log.open("a", encoding="utf-8") as log:
            log.write(json.dumps(record) + "\n")

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        write_text(self.metrics, json.dumps({"format": FORMAT, **metrics}, indent=2) + "\n")

    def clear(self) -> None:
        """Remove a run's own files and nothing else."""
        for file in self._files():
            if file.is_dir():
                shutil.rmtree(file)
            else:
                file.unlink(missing_ok=True)

    @contextmanager
    def writing(self, replace: bool = False) -> Iterator[None]:
        """Hold the folder against other processes. Without `replace`, refuse one that holds anything worth keeping."""
        if self.path.exists() and not self.path.is_dir():
            raise TcplError(f"{self.path} is a file. Give --out a folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK_NAME)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise TcplError(f"Another process is writing {self.path}. Wait for it, or choose another --out.") from None
        try:
            self._check_free(replace)
            yield
        finally:
            lock.release()

    def _check_free(self, replace: bool) -> None:
        if not self._has_own_config() and (taken := [file for file in self._files() if file.exists()]):
            raise TcplError(f"{taken[0]} is not part of a tcpl run, and would be replaced. Choose another --out.")
        if not replace and (self.checkpoint.exists() or self.model.exists()):
            raise TcplError(
                f"{self.path} holds a run already. Choose another --out; `tcpl train` takes --resume or --overwrite."
            )

    def _has_own_config(self) -> bool:
        return self.config.is_file() and self.config.read_bytes().startswith(CONFIG_HEADING.encode())

    def _files(self) -> list[Path]:
        folders = [self.evidence, self.report.parent, self.snapshot(0).path.parent]
        return [self.model, self.checkpoint, self.metrics, self.log, *folders, self.config]
