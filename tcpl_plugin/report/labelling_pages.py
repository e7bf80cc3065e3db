"""What the pages on which a person gives labels share, and the one that `tcpl suggest` writes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tcpl_plugin.data.classes import TYPO_CLOSENESS, UNKNOWN
from tcpl_plugin.data.domains import CORRECTED, Domain
from tcpl_plugin.data.labels import GAPS
from tcpl_plugin.evaluation.draws import CHOSEN
from tcpl_plugin.report.cases import Cards, Case
from tcpl_plugin.report.commands import Commands
from tcpl_plugin.report.site import SingleFileSite, Site
from tcpl_plugin.utils.files import FORMULA_STARTS, digest_of
from tcpl_plugin.utils.outputs import Output


@dataclass(frozen=True)
class Worksheet:
    """Images for a person to judge."""

    images: Domain
    classes: list[str]
    cases: Sequence[Case] | None
    """The model's answer for each image, or None where the person must not see it."""
    commands: Commands
    next_command: str
    """What to run on the saved labels, up to where their file's name goes."""
    drawn: Sequence[str] = ()
    """How each image was drawn, if not by choice."""
    head: str = ""
    """The name of the one that answered."""

    def site(self, kind: type[Site], folder: Path, output: Output) -> Site:
        return kind(folder, output, dict.fromkeys(self.images.paths, self.images.scale), self.images.paths)

    def data(self, site: Site, stem: str) -> dict[str, Any]:
        """A browser keeps a page's labels under `key`, so other images never inherit them."""
        data = Cards(site, self.classes, self.commands, self.head).data(self.cases or self.images.paths)
        for record, digest in zip(data["cases"], self.images.digests, strict=True):
            record["fingerprint"] = f"x{digest[:16]}"  # the letter keeps a spreadsheet from reading a number
        for record, drawn in zip(data["cases"], self.drawn, strict=False):
            record["drawn"] = drawn
        return data | {
            "blind": self.cases is None,
            "unknown": UNKNOWN,
            "chosen": CHOSEN,
            "corrected": CORRECTED,
            "key": digest_of([stem, self.images.digests, list(map(str, self.images.paths)), self.drawn]),
            "stem": re.sub(r"[^\w-]+", "-", stem).strip("-") or "saved",  # a browser would change other characters
            "command": self.next_command,
            "newRun": None if self.cases is None else str(self.commands.new_run),  # a sample trains nothing
            "gaps": sorted(GAPS),
            "typoCloseness": TYPO_CLOSENESS,
            "formulaStarts": FORMULA_STARTS,
        }


def write_labelling(sheet: Worksheet, page: Path, output: Output) -> None:
    site = sheet.site(SingleFileSite, page.parent, output)
    data = sheet.data(site, page.stem) | {"savesSkipped": True}
    site.page(page.name, "labelling.html", data=data, commands=sheet.commands)
