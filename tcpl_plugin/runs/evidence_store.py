"""A run's own copies of the training images that its evidence points to, so that it explains without the data."""

import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from pathlib import Path

from tcpl_plugin.data.images import jpeg_bytes, thumbnail
from tcpl_plugin.data.scaling import Scale
from tcpl_plugin.nn.heads import Head
from tcpl_plugin.nn.heads.evidence import DOMAINS, SOURCE, evidence_images
from tcpl_plugin.runs.folder import RUN_OUTPUT
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.errors import damaged
from tcpl_plugin.utils.progress import progress_bar

END_OF_A_JPEG = b"\xff\xd9"
Copy = tuple[bytes, Path, str | None]
"""A small picture, and its original's path and digest."""


class EvidenceStore:
    def __init__(self, folder: Path) -> None:
        self.folder, self._paths_file, self._digests_file = folder, folder / "paths.json", folder / "digests.json"

    def write(
        self,
        head: Head,
        images: Sequence[Sequence[tuple[Path, Scale]]],
        originals: Mapping[Path, Path] | None = None,
        digests: Sequence[str] = (),
    ) -> None:
        """`images` are each domain's, as the head counts them, and `digests` those of the labelled ones.

        The images in `originals` are another run's copies already.
        """

        def copy(domain: int, image: int) -> Copy:
            (path, scale), digest = images[domain][image], digests[image] if digests and domain == SOURCE else None
            if originals and path in originals:
                return path.read_bytes(), originals[path], digest
            return (_shrunk if digest else _shrunk.__wrapped__)(path, scale, digest), path, digest

        self._fill(head, copy)

    def copy_from(self, other: "EvidenceStore", head: Head) -> None:
        """Take over the pictures that the head still points to, and no others."""
        self._fill(head, lambda *key: (other.picture(*key).read_bytes(), other.original(*key), other.digest(*key)))

    def check(self, head: Head) -> None:
        """Each picture must be there and whole. Decoding thousands would take longer than most commands do."""
        for key in set(evidence_images(head)):
            self.original(*key)
            if not (file := self.picture(*key)).is_file() or not file.read_bytes().endswith(END_OF_A_JPEG):
                raise damaged(file)

    def picture(self, domain: int, image: int) -> Path:
        return self.folder / _name(domain, image)

    def original(self, domain: int, image: int) -> Path:
        """Where the image lay when the run was trained."""
        if (path := self._paths.get(_name(domain, image))) is None:
            raise damaged(self._paths_file)
        return Path(path)

    def digest(self, domain: int, image: int) -> str | None:
        """Of the original, if the run has it on record."""
        return self._digests.get(_name(domain, image))

    def _fill(self, head: Head, copy: Callable[[int, int], Copy]) -> None:
        keys, paths, digests = sorted(set(evidence_images(head))), {}, {}
        with ThreadPoolExecutor(ranks.cores()) as threads, progress_bar("copying evidence", len(keys)) as advance:
            for key, (picture, path, digest) in zip(keys, threads.map(lambda key: copy(*key), keys), strict=True):
                RUN_OUTPUT.write_bytes(self.picture(*key), picture)
                paths[_name(*key)], digests[_name(*key)] = str(path), digest
                advance(1)
        RUN_OUTPUT.write_text(self._digests_file, json.dumps(digests, indent=0))
        RUN_OUTPUT.write_text(self._paths_file, json.dumps(paths, indent=0))

    @cached_property
    def _paths(self) -> dict[str, str]:
        return _read(self._paths_file)

    @cached_property
    def _digests(self) -> dict[str, str]:
        return _read(self._digests_file) if self._digests_file.exists() else {}


@lru_cache(maxsize=4096)
def _shrunk(path: Path, scale: Scale, digest: str | None) -> bytes:
    """Remembered by its digest, since the runs of a comparison copy the same images."""
    return jpeg_bytes(thumbnail(path, scale))


def _name(domain: int, image: int) -> str:
    return f"{DOMAINS[domain]}-{image}.jpg"


def _read(file: Path) -> dict[str, str]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise damaged(file) from error
