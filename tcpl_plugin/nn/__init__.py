"""The heads and the losses as plain torch modules, which need no trainer and no configuration."""

from tcpl_plugin.nn.heads.base import HeadOutput, Step
from tcpl_plugin.nn.heads.evidence import Examples
from tcpl_plugin.nn.heads.examples import ExampleHead
from tcpl_plugin.nn.heads.linear import LinearHead
from tcpl_plugin.nn.heads.memory import MemoryHead
from tcpl_plugin.nn.heads.prototype import PrototypeHead
from tcpl_plugin.nn.losses.cdan import Cdan
from tcpl_plugin.nn.losses.dann import Dann
from tcpl_plugin.nn.losses.mcc import Mcc
from tcpl_plugin.nn.losses.mdd import Mdd
from tcpl_plugin.nn.losses.shot import Shot
from tcpl_plugin.nn.losses.tsallis import Tsallis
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
