"""What a run keeps of its two domains: enough to go on without the source, and to say what changed."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from tcpl_plugin.runs.folder import RUN_OUTPUT
from tcpl_plugin.runs.migrate import migrate
from tcpl_plugin.training.task import DIGEST_LENGTH
from tcpl_plugin.utils.errors import damaged
from tcpl_plugin.utils.formats import FORMAT


def write_source_features(file: Path, features: Tensor, labels: Tensor) -> None:
    RUN_OUTPUT.write_bytes(file, save({"features": features.half(), "labels": labels}, {"format": str(FORMAT)}))


def read_source_features(file: Path) -> tuple[Tensor, Tensor] | None:
    """None if the run has none: its owner may remove the file."""
    try:
        stored = load(file.read_bytes())
        return stored["features"].float(), stored["labels"]
    except FileNotFoundError:
        return None
    except (SafetensorError, KeyError) as error:
        raise damaged(file) from error


@dataclass(frozen=True)
class TargetRecord:
    """What a run knows of particular images, by the start of their digests."""

    baseline_name: str | None = "source-only"
    baseline_description: str | None = "a classifier trained on the source alone"
    """Both are None if the run has no fair baseline."""
    baseline: dict[str, int] = field(default_factory=dict)
    """The baseline's class for each target and test image. Empty if the run is its own baseline."""
    answers: dict[str, int] = field(default_factory=dict)
    """The run's class for each target image."""
    source: list[str] = field(default_factory=list)
    """The source's images, and those of the runs that this one goes on from."""
    labelled: list[str] = field(default_factory=list)
    """The images whose labels were trained on, by this run or by one that it goes on from."""
    held_out: list[str] = field(default_factory=list)
    """The test images."""
    pruned: list[str] = field(default_factory=list)
    """Labelled images that were removed from the evidence. One may be named by its path instead."""

    def write(self, file: Path) -> None:
        RUN_OUTPUT.write_text(file, json.dumps({"format": FORMAT, **asdict(self)}))

    @classmethod
    def read(cls, file: Path) -> "TargetRecord":
        """Empty for a run that has none."""
        try:
            stored = migrate("record", json.loads(file.read_bytes()), file)
            return cls(**{name: value for name, value in stored.items() if name != "format"})
        except FileNotFoundError:
            return cls()
        except (json.JSONDecodeError, UnicodeError, TypeError, KeyError) as error:
            raise damaged(file) from error

    def predictions_before(self, digests: list[str]) -> list[int | None]:
        return [self.baseline.get(digest[:DIGEST_LENGTH]) for digest in digests]
