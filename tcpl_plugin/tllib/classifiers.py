"""Our heads behind the constructor and the contract of tllib's `ImageClassifier`. Nothing here imports tllib."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from torch.utils.data import DataLoader

from tcpl_plugin.backbones import Backbone, as_maps
from tcpl_plugin.config.settings import build_config, flattened
from tcpl_plugin.data.domains import Images
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.nn.heads import HEADS, Head
from tcpl_plugin.nn.heads.base import HeadOutput
from tcpl_plugin.nn.heads.evidence import EvidenceHead
from tcpl_plugin.nn.losses.mdd import Mdd, MddOptions
from tcpl_plugin.report.explanation import Explanation
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.tllib import state
from tcpl_plugin.tllib.attachment import Attachment, Settings
from tcpl_plugin.tllib.batches import IndexedBatches
from tcpl_plugin.tllib.explaining import LoopExplainer
from tcpl_plugin.tllib.extra_loss import ExtraLoss
from tcpl_plugin.tllib.pseudo_labelers import PseudoLabeler
from tcpl_plugin.tllib.saving import save_run
from tcpl_plugin.tllib.settings import IN_ATTACH
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.utils.errors import TcplError, suggestion


class _Apply(nn.Module):
    """A function as a layer. Its `owner` follows the layer to a device, and into eval mode."""

    def __init__(self, function: Callable[[Tensor], Tensor], owner: nn.Module | None = None) -> None:
        super().__init__()
        self.forward, self.owner = function, owner


def options_it_has(head: str, **options: Any) -> dict[str, Any]:
    """Those of tllib's sizes that this head has an option for."""
    build_config({"head": head})  # which refuses a name that is not registered
    return {name: value for name, value in options.items() if name in HEADS[head].options_type.model_fields}


class DropInClassifier(nn.Module):
    """A backbone and any registered head, with the constructor and the contract of tllib's `ImageClassifier`.

    From images (B, 3, H, W), training mode gives logits (B, C) and features (B, `features_dim`), and eval mode gives
    class scores (B, C). `state_dict` also holds the step and the pseudo-labels, so a loop can resume.

    Args:
        backbone: A timm model, or a module that has `out_features` and gives maps (B, D, H, W), tokens or vectors.
        num_classes: C.
        bottleneck_dim: The width of the features, for a head that has a `width`.
        pool_layer: In place of the mean over the maps, for a head that reads no patches.
        finetune: Whether the backbone is pretrained. It then learns at a tenth of the rate, and the target is
            labelled from the first step.
        head: The name of one of our heads, or of one that you have registered. By default, the nearest examples.
        **options: The head's recipe keys, such as `per_class=5`.

    Example:
        classifier = tcpl_plugin.DropInClassifier(timm.create_model("resnet18", pretrained=True), 31)
    """

    head_name = "examples"

    def __init__(
        self,
        backbone: Any,
        num_classes: int,
        bottleneck_dim: int = 256,
        pool_layer: nn.Module | None = None,
        finetune: bool = True,
        *,
        head: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.head_name = head or self.head_name
        if not hasattr(backbone, "out_features"):
            if not hasattr(backbone, "forward_features"):
                raise TcplError("Give a timm model, or set the backbone's `out_features` to the width of its output.")
            backbone = Backbone(backbone, pooled_output=False)
        self.backbone, self.num_classes, self.finetune = backbone, num_classes, finetune
        self._options = options_it_has(self.head_name, width=bottleneck_dim) | options
        self._stored_defaults: dict[str, Any] = {}
        self.head = self._new_head()
        self.pool_layer = nn.Sequential(_Apply(partial(as_maps, network=backbone)))
        if pool_layer is not None and not isinstance(pool_layer, nn.Identity):
            if self.head.needs_patches:
                warnings.warn(f"The {self.head_name} head pools patches itself; pool_layer is not used.", stacklevel=2)
            else:
                self.pool_layer.insert(0, pool_layer)
        self._attachment: Attachment | None = None
        self._progress: dict[str, Tensor] = {}  # loaded before `attach`
        self._explainer: LoopExplainer | None = None
        self._extra_loss, self._trained_unattached = ExtraLoss(), False

    @property
    def features_dim(self) -> int:
        return self.head.features_dim

    @property
    def bottleneck(self) -> nn.Module:
        """From `pool_layer`'s output to the features that predictions are made from."""
        return _Apply(self.head.embedding, self.head)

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
        source_loader: DataLoader[Any],
        val_transform: Any,
        steps: int,
        pseudo_labeler: PseudoLabeler | None = None,
        *,
        target: Any = None,
        **settings: Any,
    ) -> IndexedBatches:
        """Return an endless iterator of source batches, with which each of the classifier's inputs must begin.

        The head's losses, memory writes, pseudo-labels and projection then happen within `forward` and `eval`.

        Args:
            source_loader: A DataLoader over any Dataset of (image, label) pairs.
            val_transform: Any deterministic function from one of its images to an input (C, H, W), such as a
                `Compose` or a `Preprocessing`. None if the items are inputs already.
            steps: How many source batches the whole training draws.
            pseudo_labeler: Self-trains on its target.
            target: Without a pseudo-labeler, the Dataset on which `save` scores the run.
            **settings: `unknown`, `calibrate`, `image_cache_gib`, `pseudo_label_view` or `report`, as in a recipe.

        Example:
            batches = classifier.attach(source_loader, val_transform, 3000, labeler)
            source_images, labels = next(batches)
            logits, features = classifier(torch.cat([source_images, target_images]))
        """
        for key in settings.keys() - IN_ATTACH:
            raise TcplError(f"`attach` takes {', '.join(IN_ATTACH)}, and not '{key}'.{suggestion(key, IN_ATTACH)}")
        settings["pseudo_labels"] = pseudo_labeler is not None
        if pseudo_labeler is not None:
            target, settings = pseudo_labeler.target, pseudo_labeler.settings | settings
        return self._attach(IndexedBatches(source_loader), val_transform, steps, target, settings).batches

    def extra_loss(self) -> Tensor:
        """Our losses of the forward passes since the last call, as a scalar to add to the loop's own.

        They then follow any scaling of that sum: a GradScaler's, or that of accumulating gradients. If it is not
        called, they join the logits' backward pass at weight 1.

        Example:
            loss = F.cross_entropy(logits[: len(labels)], labels) + classifier.extra_loss()
        """
        return self._extra_loss.take(next(self.parameters()).device)

    def explain(self, images: Images) -> list[Explanation]:
        """Why each image gets its class. Before the first projection, this explains a projected copy of the head.

        Args:
            images: A path, a PIL image, an array, a tensor, a Dataset or a list of these, before any transform.

        Example:
            (why,) = classifier.explain("mug.jpg")
            print(why.label, why.evidence[0].origin)
        """
        attachment = self._attached("explain")
        if self._explainer is None or self._explainer.device != attachment.device:
            self._explainer = LoopExplainer(attachment)
        return self._explainer.explain(images)

    def save(
        self, out: str | Path, *, overwrite: bool = False, preprocessing: Preprocessing | None = None
    ) -> dict[str, Any]:
        """Write a run that `load` and every command open, and return its metrics. Training can go on afterwards.

        Args:
            out: The run's folder.
            overwrite: Replace a run that is there.
            preprocessing: How the run reads images. Needed only if the validation transform is more than a resize,
                a centre crop and a normalisation.

        Example:
            print(classifier.save("runs/mine")["target_accuracy"])
        """
        attachment, folder = self._attached("save"), RunFolder(Path(out).expanduser().absolute())
        data = attachment.data if preprocessing is None else replace(attachment.data, preprocessing=preprocessing)
        with folder.writing(overwrite, advice=", or pass overwrite=True"):
            return save_run(attachment, data, folder)

    def train(self, mode: bool = True) -> Self:
        if not mode and self._attachment is not None:
            self._attachment.settle()
        if not mode and self._trained_unattached and isinstance(self.head, EvidenceHead):
            warnings.warn(
                "This classifier was trained without `attach`, so its head is tied to no training image: it cannot "
                "explain, and a memory stays empty and cannot answer.",
                stacklevel=3,
            )
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        if not self.training:
            return self.head.scores(self._look(x))
        attachment, self._explainer = self._attachment, None
        self._trained_unattached = attachment is None
        if attachment is not None and (stepped := attachment.step(x)) is not None:
            output, zero = stepped[0], self._extra_loss.carrier(stepped[1], begins_step=True)
        else:  # some scripts show the target in a call of its own
            output, saw_it = self._look(x), attachment is not None and "target" in attachment.method.needs
            zero = self._extra_loss.carrier(
                {} if saw_it else self.head.target_losses(output), begins_step=not attachment
            )
        logits = output.logits + zero
        if attachment is not None and logits.requires_grad:
            logits.register_hook(attachment.on_backward)
        return logits, self._second_output(output) + zero

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_explainer": None}

    def _attach(
        self, batches: IndexedBatches, transform: Any, steps: int, target: Any, settings: Settings
    ) -> Attachment:
        classifier = Classifier(nn.Sequential(self.backbone, self.pool_layer), self.head)
        settings = {"pretrained": self.finetune} | settings | {"head": self.head_name, "steps": steps}
        self._attachment = Attachment(classifier, batches, target, transform, settings, self._progress)
        self._progress, self._explainer = {}, None
        return self._attachment

    def _attached(self, verb: str) -> Attachment:
        if self._attachment is None:
            raise TcplError(f"To {verb}, a classifier needs the images that it was trained on. Call `attach` first.")
        return self._attachment

    def _new_head(self) -> Head:
        config = build_config(self._stored_defaults | flattened({self.head_name: self._options}))
        return HEADS[self.head_name](self.backbone.out_features, self.num_classes, config.section(self.head_name))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        progress = self._attachment.progress() if self._attachment else self._progress
        state.add_extras(destination, prefix, progress, self._stored_defaults)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        self._progress, defaults = state.take_extras(state_dict, prefix)
        if defaults != self._stored_defaults and any(key.startswith(f"{prefix}head.") for key in state_dict):
            self._stored_defaults = defaults
            state.replace_in_place(self.head, self._new_head())
        if self._attachment is not None:
            self._attachment.load(self._progress)
        self._explainer = None
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _look(self, x: Tensor) -> HeadOutput:
        return self.head(self.pool_layer(self.backbone(x)))

    def _second_output(self, output: HeadOutput) -> Tensor:
        return output.features


class DropInMDDClassifier(DropInClassifier):
    """For mdd.py. Training mode gives logits (B, C) and adversarial logits (B, C), and `step()` ramps the reversal.

    Args:
        width: Of the hidden layers of both classifiers. All else is as in `DropInClassifier`.

    Example:
        classifier = tcpl_plugin.DropInMDDClassifier(backbone, 31, bottleneck_dim=1024, width=1024)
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
        head: str | None = None,
        **options: Any,
    ) -> None:
        options = options_it_has(head or self.head_name, hidden=width, dropout=0.5) | options
        super().__init__(backbone, num_classes, bottleneck_dim, pool_layer, finetune, head=head, **options)
        self.adversary = Mdd(self.features_dim, num_classes, MddOptions(hidden=width))

    @property
    def bottleneck(self) -> nn.Module:
        """From the backbone's output to the features that predictions are made from."""
        return nn.Sequential(self.pool_layer, super().bottleneck)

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


class PrototypeMDDClassifier(DropInMDDClassifier):
    """TCPL's prototype head, for mdd.py.

    Example:
        classifier = tcpl_plugin.PrototypeMDDClassifier(backbone, 31, bottleneck_dim=1024, width=1024)
    """

    head_name = "prototype"


class MemoryBankClassifier(DropInClassifier):
    """IDC's memory head, for your own loop or for dann.py and its kin.

    Example:
        classifier = tcpl_plugin.MemoryBankClassifier(backbone, 31, slots=128)
    """

    head_name = "memory"


class MemoryBankMDDClassifier(DropInMDDClassifier):
    """IDC's memory head, for mdd.py.

    Example:
        classifier = tcpl_plugin.MemoryBankMDDClassifier(backbone, 31)
    """

    head_name = "memory"
