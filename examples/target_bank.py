"""A method with a bank of target features: each target image learns the answer of its nearest neighbours.

This file then stands in for the `tcpl` command, and `compare` gives the method a row:

python target_bank.py compare --source photos --target sketches --out table --freeze-backbone \\
    --methods source-only mcc neighbours neighbours+neighbours.count=10
"""

import torch
from torch import Tensor
from torch.nn import functional as F

import tcpl_plugin
from tcpl_plugin.nn import Step


class NeighboursOptions(tcpl_plugin.Options):
    trade_off: float = 0.2
    count: int = 5
    """How many neighbours an image listens to."""


class Neighbours(tcpl_plugin.Loss):
    options_type = NeighboursOptions
    needs = ("target",)

    def __init__(self, features_dim: int, num_classes: int, options: NeighboursOptions | None = None) -> None:
        super().__init__(features_dim, num_classes, options)
        self.widths = {"features": features_dim, "probabilities": num_classes}

    def prepare(self, target_size: int) -> None:
        for name, width in self.widths.items():  # as buffers, they are checkpointed and follow the device
            self.register_buffer(name, torch.zeros(target_size, width))

    def loss(self, step: Step) -> Tensor:
        images, logits = step.target_images, step.target.logits.float()
        with torch.no_grad():
            features = F.normalize(step.target.features.float(), dim=1)
            similarity = (features @ self.features.T).scatter(1, images[:, None], -2)  # never the image itself
            nearest = similarity.topk(min(self.options.count, len(self.features))).indices
            confidence, labels = self.probabilities[nearest].mean(1).max(1)  # 0 while the bank is empty
            self.features[images], self.probabilities[images] = features, logits.softmax(1)
        return (confidence * F.cross_entropy(logits, labels, reduction="none")).mean()


tcpl_plugin.register_loss("neighbours", Neighbours)

if __name__ == "__main__":
    raise SystemExit(tcpl_plugin.main())
