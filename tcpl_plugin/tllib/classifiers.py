"""Our heads behind the constructor and the contract of tllib's `ImageClassifier`. Nothing here imports tllib."""

import warnings
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from tcpl_plugin.backbones import Backbone, as_maps
from tcpl_plugin.config.settings import build_config, flattened
from tcpl_plugin.data.domains import Images
from tcpl_plugin.heads import HEADS, Head
from tcpl_plugin.heads.base import HeadOutput
from tcpl_plugin.heads.evidence import EvidenceHead
from tcpl_plugin.losses.mdd import Mdd, MddOptions
from tcpl_plugin.report.explanation import Explanation
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.tllib.attachment import Attachment, ConsistencyPseudoLabeler, Progress
from tcpl_plugin.tllib.datasets import LoopDataset
from tcpl_plugin.tllib.explaining import LoopExplainer
from tcpl_plugin.tllib.extra_loss import ExtraLoss
from tcpl_plugin.tllib.loop_data import LoopData
from tcpl_plugin.tllib.saving import save_run
from tcpl_plugin.tllib.settings import check_attach_settings
from tcpl_plugin.tllib.source_batches import SourceBatches
from tcpl_plugin.tllib.transforms import mirrors
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.formats import FORMAT, check_format, format_1_options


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


def _become(head: Head, other: Head) -> None:
    """In place, and with the same parameter objects, since an optimizer may hold them already."""
    other.to(next(head.parameters())).train(head.training)
    for name, parameter in list(other.named_parameters()):
        owner, _, leaf = name.rpartition(".")
        kept = head.get_parameter(name)
        kept.data, kept.grad = parameter.data, None
        setattr(other.get_submodule(owner), leaf, kept)
    vars(head).update({name: value for name, value in vars(other).items() if "hook" not in name})


class DropInClassifier(nn.Module):
    """A backbone and one of our heads, with the constructor and the contract of tllib's `ImageClassifier`.

    From images (B, 3, H, W), training mode gives logits (B, C) and features (B, `features_dim`), and eval mode gives
    class scores (B, C). `state_dict` also holds the step and the pseudo-labels, so a loop can resume.

    Args:
        backbone: A timm model, or a module that has `out_features` and gives maps (B, D, H, W), tokens or vectors.
        num_classes: C.
        bottleneck_dim: The width of the features.
        pool_layer: In place of the mean over the maps, for the memory head.
        finetune: Whether the backbone is pretrained. It then learns at a tenth of the rate, and the consensus
            labels the target from the first step.
        **options: The head's recipe keys, such as `per_class=5`.
    """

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
        if not hasattr(backbone, "out_features"):
            if not hasattr(backbone, "forward_features"):
                raise TcplError("Give a timm model, or set the backbone's `out_features` to the width of its output.")
            backbone = Backbone(backbone, pooled_output=False)
        self.backbone, self.num_classes, self.finetune = backbone, num_classes, finetune
        self._options, self._format = flattened({self.head_name: {"width": bottleneck_dim} | options}), FORMAT
        self.head = self._new_head()
        self.pool_layer = nn.Sequential(_AsMaps(backbone))
        if pool_layer is not None and not isinstance(pool_layer, nn.Identity):
            if self.head.needs_patches:
                warnings.warn(f"The {self.head_name} head pools patches itself; pool_layer is not used.", stacklevel=2)
            else:
                self.pool_layer.insert(0, pool_layer)
        self._attachment: Attachment | None = None
        self._loaded: Progress = {}
        self._explainer: LoopExplainer | None = None
        self._extra_loss, self._trained_unattached = ExtraLoss(), False

    @property
    def features_dim(self) -> int:
        return self.head.features_dim

    @property
    def bottleneck(self) -> nn.Module:
        """From `pool_layer`'s output to the features."""
        return _Features(self.head)

    def get_parameters(self, base_lr: float = 1.0) -> list[dict[str, Any]]:
        """Two groups for an optimizer: the backbone's parameters, and the rest.

        Args:
            base_lr: The learning rate of the rest.

        Example:
            optimizer = torch.optim.SGD(classifier.get_parameters(0.01), momentum=0.9)
        """
        in_backbone = set(self.backbone.parameters())
        rest = [parameter for parameter in self.parameters() if parameter not in in_backbone]
        rest += self._attachment.method.terms.parameters() if self._attachment else []
        return [
            {"params": list(self.backbone.parameters()), "lr": base_lr * (0.1 if self.finetune else 1.0)},
            {"params": rest, "lr": base_lr},
        ]

    def attach(
        self,
        source_loader: DataLoader[Any] | SourceBatches,
        val_transform: Any,
        steps: int,
        pseudo_labeler: ConsistencyPseudoLabeler | None = None,
        *,
        target: Any = None,
        **settings: Any,
    ) -> SourceBatches:
        """Return an endless iterator of source batches, with which each of the classifier's inputs must begin.

        The head's losses, memory writes, pseudo-labels and projection then happen within `forward` and `eval`.

        Args:
            source_loader: A DataLoader over any Dataset of (image, label) pairs.
            val_transform: Any deterministic function from one of its images to an input (C, H, W). None if the
                items are inputs already.
            steps: How many source batches the whole training draws.
            pseudo_labeler: Self-trains on its target.
            target: Without a pseudo-labeler, the Dataset on which `save` calibrates the run and gives a verdict.
            **settings: `unknown`, `calibrate`, `image_cache_gib`, `pseudo_label_view` or `report`, as in a recipe.

        Example:
            batches = classifier.attach(source_loader, val_transform, 3000, labeler)
            source_images, labels = next(batches)
            logits, features = classifier(torch.cat([source_images, target_images]))
        """
        settings = check_attach_settings(flattened(settings)) | {"pseudo_labels": pseudo_labeler is not None}
        if pseudo_labeler is not None:
            target, settings = pseudo_labeler._target, pseudo_labeler._settings | settings
        batches = source_loader if isinstance(source_loader, SourceBatches) else SourceBatches(source_loader)
        self._attach(batches, val_transform, steps, target, settings)
        return batches

    def extra_loss(self) -> Tensor:
        """Our losses of the forward passes since the last call, as a scalar to add to the loop's own.

        They then follow any scaling of that sum: a GradScaler's, or that of accumulating gradients. If it is not
        called, they join the logits' backward pass at weight 1.

        Example:
            loss = F.cross_entropy(logits[: len(labels)], labels) + classifier.extra_loss()
        """
        return self._extra_loss.take(next(self.head.parameters()).device)

    def explain(self, images: Images) -> list[Explanation]:
        """Why each image gets its class. Before the first projection, this explains a projected copy of the head.

        Args:
            images: A path, a PIL image, an array, a tensor, a Dataset or a list of these, before any transform.

        Example:
            (why,) = classifier.explain("mug.jpg")
            print(why.label, why.evidence[0].origin)
        """
        attachment = self._attached("explain")
        if self._explainer is None or self._explainer.device != next(self.head.parameters()).device:
            self._explainer = LoopExplainer(attachment)
        return self._explainer.explain(images)

    def save(self, out: str | Path, *, overwrite: bool = False) -> dict[str, Any]:
        """Write a run that `load` and every command open, and return its metrics. Training can go on afterwards.

        Args:
            out: The run's folder.
            overwrite: Replace a run that is there.

        Example:
            print(classifier.save("runs/mine")["verdict"])
        """
        attachment, folder = self._attached("save"), RunFolder(Path(out).expanduser().absolute())
        with folder.writing(overwrite, advice=", or pass overwrite=True"):
            return save_run(attachment, folder)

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
        attachment, self._explainer = self._attachment, None
        self._trained_unattached = attachment is None
        if attachment is None or (stepped := attachment.step(x)) is None:
            output = self._look(x)
            already_saw_the_target = attachment is not None and "target" in attachment.method.needs
            stepped = output, {} if already_saw_the_target else self.head.target_losses(output)
        else:
            self._extra_loss.begin_step()
        output, losses = stepped
        logits = self._extra_loss.carried_by(output.logits, losses)
        if attachment is not None and logits.requires_grad:
            logits.register_hook(attachment.on_backward)
        return logits, self._second_output(output)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_explainer": None}

    def _attach(
        self, batches: SourceBatches, val_transform: Any, steps: int, target: Any, settings: dict[str, Any]
    ) -> Attachment:
        if target is None and "unknown" in settings:
            raise TcplError("Other classes are found in a target. Give `attach` a pseudo-labeler or target=.")
        target = None if target is None else LoopDataset(target, "target")
        defaults = {"pretrained": self.finetune, "augment.flip": bool(target and any(map(mirrors, target.transforms)))}
        config = build_config(defaults | settings | {"head": self.head_name, "steps": steps})
        data = LoopData(batches.dataset, target, val_transform, self.num_classes)
        classifier = Classifier(nn.Sequential(self.backbone, self.pool_layer), self.head)
        attachment = self._attachment = Attachment(classifier, batches, data, config)
        attachment.load(self._loaded)
        self._loaded, self._explainer = {}, None
        return attachment

    def _attached(self, verb: str) -> Attachment:
        if self._attachment is None:
            raise TcplError(f"To {verb}, a classifier needs the images that it was trained on. Call `attach` first.")
        return self._attachment

    def _new_head(self) -> Head:
        defaults = flattened({self.head_name: format_1_options(self.head_name)}) if self._format == 1 else {}
        options = build_config(defaults | self._options).section(self.head_name)
        return HEADS[self.head_name](self.backbone.out_features, self.num_classes, options)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        progress = self._attachment.progress() if self._attachment else self._loaded
        destination[f"{prefix}format"] = torch.tensor(self._format)
        destination.update({f"{prefix}progress.{name}": value for name, value in progress.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        version, ours = int(state_dict.pop(f"{prefix}format", 1)), f"{prefix}progress."
        check_format(version, Path("The state dictionary"))
        progress = {key.removeprefix(ours): state_dict.pop(key) for key in list(state_dict) if key.startswith(ours)}
        if version != self._format and any(key.startswith(f"{prefix}head.") for key in state_dict):
            self._format = version  # it says which defaults the head was built with
            _become(self.head, self._new_head())
        if self._attachment is None:
            self._loaded = progress
        else:
            self._attachment.load(progress)
        self._explainer = None
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _look(self, x: Tensor) -> HeadOutput:
        return self.head(self.pool_layer(self.backbone(x)))

    def _second_output(self, output: HeadOutput) -> Tensor:
        return output.features


class DropInMddClassifier(DropInClassifier):
    """Training mode gives logits (B, C) and adversarial logits (B, C), and `step()` ramps the gradient reversal.

    Args:
        width: Of the hidden layers of both classifiers. All else is as in `PrototypeClassifier`.
    """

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
    """TCPL's prototype head, for your own loop or for dann.py, cdan.py and their kin.

    Example:
        classifier = tcpl_plugin.PrototypeClassifier(timm.create_model("resnet18", pretrained=True), 31, per_class=5)
    """

    head_name = "prototype"


class PrototypeMDDClassifier(DropInMddClassifier):
    """TCPL's prototype head, for mdd.py.

    Example:
        classifier = tcpl_plugin.PrototypeMDDClassifier(backbone, 31, bottleneck_dim=1024, width=1024)
    """

    head_name = "prototype"


class MemoryBankClassifier(DropInClassifier):
    """IDC's memory head, with the arguments and the methods of `PrototypeClassifier`.

    Example:
        classifier = tcpl_plugin.MemoryBankClassifier(backbone, 31, slots=128)
    """

    head_name = "memory"


class MemoryBankMDDClassifier(DropInMddClassifier):
    """IDC's memory head, with the arguments and the methods of `PrototypeMDDClassifier`.

    Example:
        classifier = tcpl_plugin.MemoryBankMDDClassifier(backbone, 31)
    """

    head_name = "memory"
