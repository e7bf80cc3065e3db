"""Our heads behind the constructor and the contract of tllib's `ImageClassifier`. Nothing here imports tllib."""

import warnings
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from tcpl_plugin.backbones import as_maps
from tcpl_plugin.config import build_config, flattened
from tcpl_plugin.engine.classifier import Classifier
from tcpl_plugin.heads import HEADS, Head
from tcpl_plugin.heads.base import HeadOutput
from tcpl_plugin.heads.evidence import EvidenceHead
from tcpl_plugin.host.attachment import Attachment, ConsistencyPseudoLabeler
from tcpl_plugin.host.source_batches import SourceBatches
from tcpl_plugin.host.transforms import preprocessing_of
from tcpl_plugin.losses.mdd import Mdd, MddOptions


class _CarryLoss(torch.autograd.Function):
    """The logits unchanged; a backward pass through them also minimises `loss`, at weight 1.

    tllib's loops have no slot for another loss, and whatever is added to theirs gets scaled or negated.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, loss: Tensor) -> Tensor:
        return logits.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return gradient, gradient.new_ones(())


class _AsMaps(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self._backbone = (backbone,)  # in a tuple, so that its weights are not stored a second time

    def forward(self, output: Tensor) -> Tensor:
        return as_maps(output, self._backbone[0])


class _Features(nn.Module):
    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head

    def forward(self, maps: Tensor) -> Tensor:
        return self.head.features(maps)


class DropInClassifier(nn.Module):
    """Training mode returns (logits, features), eval mode the class scores. `options` are the head's recipe keys."""

    head_name: ClassVar[str]

    def __init__(
        self,
        backbone: Any,
        num_classes: int,
        bottleneck_dim: int = 256,
        pool_layer: nn.Module | None = None,
        finetune: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        self.backbone, self.num_classes, self.finetune = backbone, num_classes, finetune
        head_options = build_config(flattened({self.head_name: {"width": bottleneck_dim} | options})).section(
            self.head_name
        )
        self.head = HEADS[self.head_name](backbone.out_features, num_classes, head_options)
        self.pool_layer = nn.Sequential(_AsMaps(backbone))
        if pool_layer is not None and not isinstance(pool_layer, nn.Identity):
            if self.head.needs_patches:
                warnings.warn(f"The {self.head_name} head pools patches itself; pool_layer is not used.", stacklevel=2)
            else:
                self.pool_layer.insert(0, pool_layer)
        self._attachment: Attachment | None = None
        self._trained_unattached = False

    @property
    def features_dim(self) -> int:
        return self.head.features_dim

    @property
    def bottleneck(self) -> nn.Module:
        """From `pool_layer`'s output to the features."""
        return _Features(self.head)

    def get_parameters(self, base_lr: float = 1.0) -> list[dict[str, Any]]:
        in_backbone = set(self.backbone.parameters())
        return [
            {"params": list(self.backbone.parameters()), "lr": base_lr * (0.1 if self.finetune else 1.0)},
            {"params": [parameter for parameter in self.parameters() if parameter not in in_backbone], "lr": base_lr},
        ]

    def attach(
        self,
        source_loader: DataLoader[Any] | SourceBatches,
        val_transform: Any,
        steps: int,
        pseudo_labeler: ConsistencyPseudoLabeler | None = None,
    ) -> SourceBatches:
        """Return the iterator to draw source batches from, in place of `ForeverDataIterator(source_loader)`.

        The loop needs no other change: the head's losses, memory writes, pseudo-labels and projection then happen
        within `forward` and `eval`. `steps` is the length of the whole training.
        """
        batches = source_loader if isinstance(source_loader, SourceBatches) else SourceBatches(source_loader)
        classifier = Classifier(nn.Sequential(self.backbone, self.pool_layer), self.head)
        self._attachment = Attachment(classifier, batches, preprocessing_of(val_transform), steps, pseudo_labeler)
        return batches

    def train(self, mode: bool = True) -> Self:
        if not mode and self._attachment is not None:
            self._attachment.settle()
        if not mode and self._trained_unattached and isinstance(self.head, EvidenceHead):
            warnings.warn(
                f"This classifier was trained without `attach`, so no {self.head.unit_name} is tied to a training "
                "image: a memory stays empty and cannot answer, and prototypes are never projected.",
                stacklevel=3,
            )
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        if not self.training:
            return self.head.scores(self._look(x))
        attachment = self._attachment
        self._trained_unattached = attachment is None
        if (stepped := None if attachment is None else attachment.step(x)) is None:
            output = self._look(x)
            already_saw_the_target = attachment is not None and attachment.labeler is not None
            stepped = output, {} if already_saw_the_target else self.head.target_losses(output)
        output, losses = stepped
        logits = _CarryLoss.apply(output.logits, torch.stack(list(losses.values())).sum()) if losses else output.logits
        return logits, self._second_output(output)

    def _look(self, x: Tensor) -> HeadOutput:
        return self.head(self.pool_layer(self.backbone(x)))

    def _second_output(self, output: HeadOutput) -> Tensor:
        return output.features


class DropInMddClassifier(DropInClassifier):
    """The form for mdd.py: training mode returns (logits, adversarial logits), and `step` ramps the reversal."""

    def __init__(
        self,
        backbone: Any,
        num_classes: int,
        bottleneck_dim: int = 1024,
        pool_layer: nn.Module | None = None,
        finetune: bool = True,
        *,
        width: int = 1024,
        **options: Any,
    ) -> None:
        as_in_tllib = {"hidden": width, "dropout": 0.5}
        super().__init__(backbone, num_classes, bottleneck_dim, pool_layer, finetune, **as_in_tllib | options)
        self.adversary = Mdd(self.features_dim, num_classes, MddOptions(hidden=width))

    @property
    def bottleneck(self) -> nn.Module:
        """From the backbone's output to the features."""
        return nn.Sequential(self.pool_layer, _Features(self.head))

    def step(self) -> None:
        self.adversary.reversal.step()

    def _second_output(self, output: HeadOutput) -> Tensor:
        return self.adversary.adversarial_logits(output.features)


class PrototypeClassifier(DropInClassifier):
    """TCPL's prototype head, for dann.py, cdan.py and their kin."""

    head_name = "prototype"


class PrototypeMDDClassifier(DropInMddClassifier):
    """TCPL's prototype head, for mdd.py."""

    head_name = "prototype"


class MemoryBankClassifier(DropInClassifier):
    """IDC's memory head, for dann.py, cdan.py and their kin."""

    head_name = "memory"


class MemoryBankMDDClassifier(DropInMddClassifier):
    """IDC's memory head, for mdd.py."""

    head_name = "memory"
