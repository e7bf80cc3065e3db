"""Losses that draw the source and target domains together, by name."""

from tcpl_plugin.alignment.base import Alignment
from tcpl_plugin.alignment.cdan import Cdan
from tcpl_plugin.alignment.dann import Dann
from tcpl_plugin.alignment.mcc import Mcc
from tcpl_plugin.alignment.mdd import Mdd

ALIGNMENTS: dict[str, type[Alignment]] = {
    "dann": Dann,
    "cdan": Cdan,
    "mdd": Mdd,
    "mcc": Mcc,
}
