"""What a run keeps of its two domains: enough to go on without the source, and to say what changed."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from tcpl_plugin.runs.folder import RUN_OUTPUT
from tcpl_plugin.utils.errors import damaged
from tcpl_plugin.utils.formats import FORMAT, check_format

DIGEST_LENGTH = 16


def write_source_features(file: Path, features: Tensor, labels: Tensor) -> None:
    RUN_OUTPUT.write_bytes(file, save({"features": features.half(), "labels": labels}, {"format": str(FORMAT)}))


def read_source_features(file: Path) -> tuple[Tensor, Tensor] | None:
    """None if the run has none: its owner may remove the file."""
    try:
        stored = load_file(file)
        return stored["features"].float(), stored["labels"]
    except FileNotFoundError:
        return None
    except (SafetensorError, KeyError) as error:
        raise damaged(file) from error


@dataclass(frozen=True)
class TargetRecord:
    """Of the target's images, by the start of their digests."""

    source_only: dict[str, int]
    """The class that each was given before adapting."""
    labelled: list[str]
    """Those whose labels were trained on."""

    def write(self, file: Path) -> None:
        RUN_OUTPUT.write_text(file, json.dumps({"format": FORMAT, **asdict(self)}))

    @classmethod
    def read(cls, file: Path) -> "TargetRecord":
        """Empty for a run that has none, such as one of format 1."""
        try:
            stored = json.loads(file.read_bytes())
            version, record = stored.pop("format"), cls(**stored)
        except FileNotFoundError:
            return cls({}, [])
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise damaged(file) from error
        check_format(version, file)
        return record

    def predictions_before(self, digests: list[str]) -> list[int | None]:
        return [self.source_only.get(digest[:DIGEST_LENGTH]) for digest in digests]

    def were_labelled(self, digests: list[str]) -> list[bool]:
        labelled = set(self.labelled)
        return [digest[:DIGEST_LENGTH] in labelled for digest in digests]
