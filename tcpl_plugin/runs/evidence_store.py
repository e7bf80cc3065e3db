"""A run's own copies of the training images that its evidence points to, so that it explains without the data."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from tcpl_plugin.data.images import jpeg_bytes, open_image, thumbnail
from tcpl_plugin.data.scaling import Scale
from tcpl_plugin.heads import Head
from tcpl_plugin.heads.evidence import DOMAINS, evidence_images
from tcpl_plugin.runs.folder import RUN_OUTPUT
from tcpl_plugin.utils.errors import TcplError, damaged


class EvidenceStore:
    def __init__(self, folder: Path) -> None:
        self.folder, self._index_file = folder, folder / "paths.json"

    def write(
        self, head: Head, images: Sequence[Sequence[tuple[Path, Scale]]], originals: Mapping[Path, Path] | None = None
    ) -> None:
        """`images` are each domain's, as the head counts them. Those in `originals` are copies already."""
        copies = originals or {}

        def shrunk(domain: int, image: int) -> bytes:
            path, scale = images[domain][image]
            return path.read_bytes() if path in copies else jpeg_bytes(thumbnail(path, scale))

        self._fill(head, lambda domain, image: copies.get(path := images[domain][image][0], path), shrunk)

    def copy_from(self, other: "EvidenceStore", head: Head) -> None:
        """Take over the pictures that the head still points to, and no others."""
        self._fill(head, other.original, lambda domain, image: other.picture(domain, image).read_bytes())

    def check(self, head: Head) -> None:
        for key in set(evidence_images(head)):
            self.original(*key)
            try:
                open_image(self.picture(*key))
            except TcplError as error:
                raise damaged(self.picture(*key)) from error

    def picture(self, domain: int, image: int) -> Path:
        return self.folder / f"{DOMAINS[domain]}-{image}.jpg"

    def original(self, domain: int, image: int) -> Path:
        """Where the image lay when the run was trained."""
        return Path(self._index[self.picture(domain, image).name])

    def _fill(self, head: Head, original: Callable[[int, int], Path], content: Callable[[int, int], bytes]) -> None:
        index = {}
        for key in sorted(set(evidence_images(head))):
            RUN_OUTPUT.write_bytes(self.picture(*key), content(*key))
            index[self.picture(*key).name] = str(original(*key))
        RUN_OUTPUT.write_text(self._index_file, json.dumps(index, indent=0))

    @cached_property
    def _index(self) -> dict[str, str]:
        try:
            return json.loads(self._index_file.read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise damaged(self._index_file) from error
