"""Classifiers of feature maps, by name."""

from tcpl_plugin.nn.heads.base import Head
from tcpl_plugin.nn.heads.examples import ExampleHead
from tcpl_plugin.nn.heads.linear import LinearHead
from tcpl_plugin.nn.heads.memory import MemoryHead
from tcpl_plugin.nn.heads.prototype import PrototypeHead
from tcpl_plugin.nn.heads.weight_norm import WeightNormHead
from tcpl_plugin.utils.registry import Registry

HEADS = Registry[type[Head]](
    examples=ExampleHead, linear=LinearHead, prototype=PrototypeHead, memory=MemoryHead, weight_norm=WeightNormHead
)
