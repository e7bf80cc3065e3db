"""The losses that `--alignment` can name."""

from tcpl_plugin.nn.losses.base import Loss
from tcpl_plugin.nn.losses.cdan import Cdan
from tcpl_plugin.nn.losses.dann import Dann
from tcpl_plugin.nn.losses.mcc import Mcc
from tcpl_plugin.nn.losses.mdd import Mdd
from tcpl_plugin.nn.losses.shot import Shot
from tcpl_plugin.utils.registry import Registry

LOSSES = Registry[type[Loss]](dann=Dann, cdan=Cdan, mdd=Mdd, mcc=Mcc, shot=Shot)
