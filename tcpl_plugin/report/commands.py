"""The commands that pages show, quoted for a POSIX shell."""

import shlex
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Commands:
    run: Path
    new_run: Path
    """How the name of a new run begins. A page's script ends it with a hash of what goes into that run."""
    version: int = 0
    """Tells the run from an earlier one in the same folder."""

    def on_run(self, command: str, *arguments: object) -> str:
        return shlex.join(["tcpl", command, str(self.run), *map(str, arguments)])

    def train(self, *arguments: object) -> str:
        """A page's script adds --out."""
        return shlex.join(["tcpl", "train", "--from", str(self.run), *map(str, arguments)])

    def pruning(self) -> dict[str, str]:
        """What a page's script makes `tcpl prune` from. The browser keeps the ticks under `key`."""
        return {"command": self.on_run("prune"), "newRun": str(self.new_run), "key": f"{self.version}/{self.run}"}
