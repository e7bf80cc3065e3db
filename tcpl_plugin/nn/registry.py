"""The heads that `--head` can name, and the losses that `--alignment` can."""

from tcpl_plugin.nn.examples import ExampleHead
from tcpl_plugin.nn.head import Head
from tcpl_plugin.nn.linear import LinearHead, WeightNormHead
from tcpl_plugin.nn.losses import Cdan, Dann, Loss, Mcc, Mdd, Shot
from tcpl_plugin.nn.memory import MemoryHead
from tcpl_plugin.nn.prototypes import PrototypeHead
from tcpl_plugin.utils.options import Registry

HEADS = Registry[type[Head]](
    examples=ExampleHead, linear=LinearHead, prototype=PrototypeHead, memory=MemoryHead, weight_norm=WeightNormHead
)

LOSSES = Registry[type[Loss]](dann=Dann, cdan=Cdan, mdd=Mdd, mcc=Mcc, shot=Shot)
