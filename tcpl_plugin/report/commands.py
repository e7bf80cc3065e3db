"""The commands that pages show, quoted for a POSIX shell."""

import shlex
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Commands:
    run: Path
    new_run: Path
    """A folder that does not exist yet, for the commands that write a run."""

    def on_run(self, command: str, *arguments: object) -> str:
        return shlex.join(["tcpl", command, str(self.run), *map(str, arguments)])

    def prune(self, *images: object) -> str:
        """Without images, it ends where a page's script adds them."""
        return self.on_run("prune", "--out", self.new_run, "--images", *images)

    def train(self, *arguments: object) -> str:
        return shlex.join(["tcpl", "train", "--from", str(self.run), "--out", str(self.new_run), *map(str, arguments)])
