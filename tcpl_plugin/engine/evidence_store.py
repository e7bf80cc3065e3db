"""A run's own copies of the training images that its evidence points to, so that it explains without the data."""

import io
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from tcpl_plugin.data.images import thumbnail
from tcpl_plugin.errors import TcplError
from tcpl_plugin.files import write_text
from tcpl_plugin.heads.base import DOMAINS, Origins


class EvidenceStore:
    def __init__(self, folder: Path) -> None:
        self.folder, self._index_file = folder, folder / "paths.json"

    def write(self, origins: Origins, paths: Sequence[Sequence[Path]]) -> None:
        """`paths` holds each domain's images, in the order that `origins` counts them."""

        def shrunk(domain: int, image: int) -> bytes:
            buffer = io.BytesIO()
            thumbnail(paths[domain][image]).save(buffer, "jpeg", quality=85)
            return buffer.getvalue()

        self._fill(origins, lambda domain, image: paths[domain][image], shrunk)

    def copy_from(self, other: "EvidenceStore", origins: Origins) -> None:
        """Take over the pictures that `origins` still points to, and no others."""
        self._fill(origins, other.original, lambda domain, image: other.picture(domain, image).read_bytes())

    def picture(self, domain: int, image: int) -> Path:
        return self.folder / f"{DOMAINS[domain]}-{image}.jpg"

    def original(self, domain: int, image: int) -> Path:
        """Where the image lay when the run was trained."""
        return Path(self._index[self.picture(domain, image).name])

    def _fill(
        self, origins: Origins, original: Callable[[int, int], Path], content: Callable[[int, int], bytes]
    ) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        index = {}
        for key in sorted(set(origins.in_use())):
            self.picture(*key).write_bytes(content(*key))
            index[self.picture(*key).name] = str(original(*key))
        write_text(self._index_file, json.dumps(index, indent=0))

    @cached_property
    def _index(self) -> dict[str, str]:
        try:
            return json.loads(self._index_file.read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise TcplError(f"{self._index_file} is missing or damaged. Copy the run's whole folder.") from error
