"""Deep CORAL (Sun and Saenko, 2016) as a loss of your own. This file then stands in for the `tcpl` command:

python own_loss.py train --source photos --target sketches --out run --alignment coral --coral.trade-off 0.5
python own_loss.py tllib --head prototype --alignment coral -- erm.py data/office31 -d Office31 -s A -t W
"""

from torch import Tensor

import tcpl_plugin
from tcpl_plugin.nn import HeadOutput


class Coral(tcpl_plugin.Loss):
    def forward(self, source: HeadOutput, target: HeadOutput) -> Tensor:
        return (source.features.T.cov() - target.features.T.cov()).square().mean() / 4


tcpl_plugin.register_loss("coral", Coral)

if __name__ == "__main__":
    raise SystemExit(tcpl_plugin.main())
