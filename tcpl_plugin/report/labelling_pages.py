"""What the pages on which a person gives labels share, and the one that `tcpl suggest` writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tcpl_plugin.data.classes import UNKNOWN
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.report.cases import Cards, Case, Illustrations
from tcpl_plugin.report.site import SingleFileSite, Site
from tcpl_plugin.utils.files import FORMULA_STARTS, digest_of
from tcpl_plugin.utils.outputs import Output


@dataclass(frozen=True)
class Worksheet:
    """Some or all of a domain's images, for a person to judge."""

    domain: Domain
    cases: Sequence[Case]
    classes: list[str]
    illustrations: Illustrations | None

    def site(self, kind: type[Site], folder: Path, output: Output) -> Site:
        return kind(folder, output, dict.fromkeys(self.domain.paths, self.domain.scale), [c.path for c in self.cases])

    def data(self, site: Site, saved_as: str) -> dict[str, Any]:
        """A browser keeps a page's labels under `key`, so other images never inherit them."""
        return Cards(site, self.illustrations).data(self.cases) | {
            "classes": self.classes,
            "unknown": UNKNOWN,
            "key": digest_of([saved_as, self.domain.digests, [str(case.path) for case in self.cases]]),
            "file": saved_as,
            "formulaStarts": FORMULA_STARTS,
        }


def write_suggestion_page(sheet: Worksheet, page: Path, table: Path, output: Output, for_testing: bool) -> None:
    site = sheet.site(SingleFileSite, page.parent, output)
    site.page(page.name, "suggestions.html", data=sheet.data(site, table.name), for_testing=for_testing)
