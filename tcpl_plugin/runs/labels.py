"""A run's own store of the labels that its user gave, so that none depends on a file outside the run."""

import json
from dataclasses import dataclass
from pathlib import Path

from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import jpeg_bytes, thumbnail
from tcpl_plugin.runs.folder import RUN_OUTPUT, RunFolder
from tcpl_plugin.runs.lineage import DIGEST_LENGTH
from tcpl_plugin.runs.migrate import migrate
from tcpl_plugin.training.given_labels import Label, Labels
from tcpl_plugin.utils.errors import damaged
from tcpl_plugin.utils.formats import FORMAT


@dataclass(frozen=True)
class StoredLabels:
    folder: RunFolder

    def read(self) -> dict[str, Label]:
        """Empty for a run that was given none."""
        if not (file := self.folder.labels).is_file():
            return {}
        try:
            rows = migrate("labels", json.loads(file.read_bytes()), file)["labels"]
            return {
                row["digest"]: Label(
                    row["label"], row["round"], Path(row["path"]), self._copy(row["digest"]), row["drawn"]
                )
                for row in rows
            }
        except (json.JSONDecodeError, UnicodeError, TypeError, KeyError) as error:
            raise damaged(file) from error

    def write(self, labels: Labels, images: Domain | None = None) -> None:
        """`images` has one for each label. It is needed only for those that no run has a copy of."""
        for row, (digest, label) in enumerate(labels.items()):
            if label.copy is not None and label.copy.is_file():
                RUN_OUTPUT.write_bytes(self._copy(digest), label.copy.read_bytes())
            elif images is not None:
                RUN_OUTPUT.write_bytes(self._copy(digest), jpeg_bytes(thumbnail(images.paths[row], images.scale)))
        rows = [
            {"digest": digest, "label": label.name, "round": label.round, "path": str(label.path), "drawn": label.drawn}
            for digest, label in labels.items()
        ]
        if rows:
            RUN_OUTPUT.write_text(self.folder.labels, json.dumps({"format": FORMAT, "labels": rows}, indent=1))

    def _copy(self, digest: str) -> Path:
        return self.folder.labels.with_name(f"{digest[:DIGEST_LENGTH]}.jpg")
