"""A run's own copies of the training images that its evidence points to, so that it explains without the data."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from tcpl_plugin.data.images import thumbnail
from tcpl_plugin.errors import TcplError
from tcpl_plugin.files import write_text
from tcpl_plugin.heads.base import DOMAINS, UNKNOWN, Origins


class EvidenceStore:
    def __init__(self, folder: Path) -> None:
        self.folder, self._index_file = folder, folder / "paths.json"

    def write(self, origins: Origins, paths: Sequence[Sequence[Path]]) -> None:
        """`paths` holds each domain's images, in the order that `origins` counts them."""
        self.folder.mkdir(parents=True, exist_ok=True)
        used = origins.images != UNKNOWN
        index = {}
        for domain, image in sorted(
            set(zip(origins.domains[used].tolist(), origins.images[used].tolist(), strict=True))
        ):
            thumbnail(paths[domain][image]).save(self.picture(domain, image), quality=85)
            index[self.picture(domain, image).name] = str(paths[domain][image])
        write_text(self._index_file, json.dumps(index, indent=0))
        for stale in self.folder.glob("*.jpg"):
            if stale.name not in index:
                stale.unlink()

    def picture(self, domain: int, image: int) -> Path:
        return self.folder / f"{DOMAINS[domain]}-{image}.jpg"

    def original(self, domain: int, image: int) -> Path:
        """Where the image lay when the run was trained."""
        return Path(self._index[self.picture(domain, image).name])

    @cached_property
    def _index(self) -> dict[str, str]:
        try:
            return json.loads(self._index_file.read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise TcplError(f"{self._index_file} is missing or damaged. Copy the run's whole folder.") from error
