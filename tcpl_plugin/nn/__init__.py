"""The heads and the losses as plain torch modules, which need no trainer and no configuration."""

from tcpl_plugin.heads.base import HeadOutput, Step
from tcpl_plugin.heads.evidence import Examples
from tcpl_plugin.heads.examples import ExampleHead
from tcpl_plugin.heads.linear import LinearHead
from tcpl_plugin.heads.memory import MemoryHead
from tcpl_plugin.heads.prototype import PrototypeHead
from tcpl_plugin.losses.cdan import Cdan
from tcpl_plugin.losses.dann import Dann
from tcpl_plugin.losses.mcc import Mcc
from tcpl_plugin.losses.mdd import Mdd
from tcpl_plugin.losses.shot import Shot
from tcpl_plugin.losses.tsallis import Tsallis
from tcpl_plugin.utils.features import Features

__all__ = [
    "Cdan",
    "Dann",
    "ExampleHead",
    "Examples",
    "Features",
    "HeadOutput",
    "LinearHead",
    "Mcc",
    "Mdd",
    "MemoryHead",
    "PrototypeHead",
    "Shot",
    "Step",
    "Tsallis",
]
