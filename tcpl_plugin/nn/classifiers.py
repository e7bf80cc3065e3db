"""Our heads behind the constructor and the contract of tllib's `ImageClassifier`. Nothing here imports tllib."""

import json
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tcpl_plugin.nn.examples import ExampleHead
from tcpl_plugin.nn.head import Head, HeadOutput, Step
from tcpl_plugin.nn.losses import Mdd, MddOptions
from tcpl_plugin.nn.memory import IDC_PAPER
from tcpl_plugin.nn.prototypes import TCPL_PAPER
from tcpl_plugin.nn.registry import HEADS
from tcpl_plugin.utils import FORMAT
from tcpl_plugin.utils.errors import TcplError, suggestion
from tcpl_plugin.utils.features import as_maps
from tcpl_plugin.utils.options import checked_options

PAPERS: dict[str, tuple[str, dict[str, Any]]] = {
    "tcpl-paper": ("prototype", TCPL_PAPER),
    "idc-paper": ("memory", IDC_PAPER),
}
State = dict[str, Tensor]


class _Apply(nn.Module):
    """A function as a layer. Its `owner` follows the layer to a device, and into eval mode."""

    def __init__(self, function: Callable[[Tensor], Tensor], owner: nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, inputs: Tensor) -> Tensor:
        return self.function(inputs)


class TimmFeatures(nn.Module):
    """A timm model without its classifier: its maps (B, D, H, W), or with `as_given` whatever it has in their place."""

    def __init__(self, network: Any, as_given: bool = False) -> None:
        super().__init__()
        self.network, self.out_features, self.as_given = network, network.num_features, as_given

    def forward(self, images: Tensor) -> Tensor:
        output = self.network.forward_features(images)
        return output if self.as_given else as_maps(output, self.network)


def _freeze_unused(backbone: nn.Module) -> None:
    """DistributedDataParallel waits for a gradient of every weight that trains, and these layers are never called."""
    if isinstance(backbone, TimmFeatures):
        unused = [getattr(backbone.network, name, None) for name in ("head", "fc", "classifier", "fc_norm")]
    else:
        unused = [getattr(backbone, "fc", None)] if hasattr(backbone, "copy_head") else []  # tllib's ResNets
    for layer in unused:
        if isinstance(layer, nn.Module):
            layer.requires_grad_(False)


def options_it_has(head: str, **options: Any) -> dict[str, Any]:
    """Those of tllib's sizes that this head has an option for."""
    if head not in HEADS:
        raise TcplError(f"No head is called '{head}'.{suggestion(head, HEADS)} There are {', '.join(HEADS)}.")
    return {name: value for name, value in options.items() if name in HEADS[head].options_type.model_fields}


def _with_images(name: str) -> Any:
    """A function of `tllib.attachment`. What reads datasets or writes files is loaded only when it is asked for."""
    return getattr(import_module("tcpl_plugin.tllib.attachment"), name)


class DropInClassifier(nn.Module):
    """A backbone and any registered head, with the constructor and the contract of tllib's `ImageClassifier`.

    From images (B, 3, H, W), training mode gives logits (B, C) and features (B, `features_dim`), and eval mode gives
    class scores (B, C).

    Args:
        backbone: A timm model, or a module that has `out_features` and gives maps (B, D, H, W), tokens or vectors.
        num_classes: C.
        bottleneck_dim: The width of the features, for a head that has a `width` or `channels`.
        pool_layer: From the backbone's own output to a vector, in place of the mean, for a head that reads no patches.
        finetune: Whether the backbone is pretrained. It then learns at a tenth of the rate.
        head: The name of one of our heads, or of one that you have registered. By default, the nearest examples.
        recipe: "tcpl-paper" or "idc-paper", for that paper's head with its published settings.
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
        pool_layer: Callable[[Tensor], Tensor] | None = None,
        finetune: bool = True,
        *,
        head: str | None = None,
        recipe: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.head_name = head or self.head_name
        self.num_classes, self.finetune = num_classes, finetune
        self._defaults = self._published(recipe) if recipe else {}
        self._defaults = options_it_has(self.head_name, width=bottleneck_dim, channels=bottleneck_dim) | self._defaults
        self._options, self._stored_defaults = options, dict[str, Any]()
        pools = pool_layer is not None and not isinstance(pool_layer, nn.Identity)
        if pools and HEADS[self.head_name].needs_patches:
            warnings.warn(f"The {self.head_name} head pools patches itself; pool_layer is not used.", stacklevel=2)
            pools = False
        if not hasattr(backbone, "out_features"):
            if not hasattr(backbone, "forward_features"):
                raise TcplError("Give a timm model, or set the backbone's `out_features` to the width of its output.")
            backbone = TimmFeatures(backbone, as_given=pools)
        _freeze_unused(backbone)
        self.backbone = backbone
        self.head = self._new_head()
        self.pool_layer = nn.Sequential(_Apply(partial(as_maps, network=backbone)))
        if pools and pool_layer is not None:
            self.pool_layer.insert(0, pool_layer if isinstance(pool_layer, nn.Module) else _Apply(pool_layer))
        self.attachment: Any = None
        self._progress: State = {}  # an attached loop's, loaded before `attach`
        self.register_state_dict_post_hook(_add_progress)

    @property
    def features_dim(self) -> int:
        return self.head.features_dim

    @property
    def bottleneck(self) -> nn.Module:
        """From `pool_layer`'s output to the features that predictions are made from."""
        return _Apply(self.head.embedding, self.head)

    def forward(self, x: Tensor) -> Any:
        if not self.training:
            return self.head.scores(self.outputs(x))
        output = self._training_outputs(x)
        return output.logits, output.features

    def outputs(self, x: Tensor) -> HeadOutput:
        """All that the head makes of images, in either mode."""
        return self.head(self.pool_layer(self.backbone(x)))

    def extra_loss(
        self,
        y_s: Tensor | None = None,
        f_s: Tensor | None = None,
        labels_s: Tensor | None = None,
        y_t: Tensor | None = None,
        f_t: Tensor | None = None,
        pseudo_labels: Tensor | None = None,
    ) -> Tensor:
        """The head's own losses on a batch, as a scalar to add to yours. A memory also writes the batch to its banks.

        After `attach`, give no arguments. It then returns our losses of the forward passes since the last call, so that
        they follow a GradScaler or accumulated batches. If it is not called, they join the logits' backward pass.

        Args:
            y_s: The source's logits (B, C).
            f_s: Its features (B, `features_dim`).
            labels_s: Its labels (B,).
            y_t: The target's logits. Only the papers' settings use the target.
            f_t: Its features.
            pseudo_labels: Its labels from the pseudo-labeler, with -1 for none.

        Example:
            loss = F.cross_entropy(y_s, labels_s) + classifier.extra_loss(y_s, f_s, labels_s)
        """
        zero = torch.zeros((), device=next(self.parameters()).device)
        if self.attachment is not None and self.attachment.batches is not None:
            return zero + self.attachment.extra_loss.take()
        if y_s is None or f_s is None or labels_s is None:
            raise TcplError("Without `attach`, extra_loss needs the source's batch: extra_loss(y_s, f_s, labels_s).")
        if f_s.shape[1:] != (self.features_dim,):
            raise TcplError(
                f"f_s must be the features (B, {self.features_dim}), not {tuple(f_s.shape)}. An MDD classifier gives "
                "them with classifier(x, return_features=True), and a head of your own must set its `features_dim`."
            )
        step = Step(HeadOutput(y_s, f_s), labels_s)
        if y_t is not None and f_t is not None:
            step = step._replace(target=HeadOutput(y_t, f_t))
        if pseudo_labels is not None:
            step = step._replace(pseudo_labelled=step.target, pseudo_labels=pseudo_labels)
        loss = sum(self.head.losses(step).values(), zero)
        if self.training:
            self.head.observe(step)
        return loss

    def project(self, source_loader: Iterable[Any], val_transform: Any = None, *, target: Any = None) -> None:
        """Project the prototypes, slots or examples onto real source images. Then `explain` and `save` work.

        Args:
            source_loader: A DataLoader of (image, label) pairs, or a list of such batches.
            val_transform: How the images are read. By default, the dataset's own transform without its random steps.
            target: The Dataset on which `save` scores the run.

        Example:
            classifier.project(source_loader)  # before the last validation
        """
        _with_images("project")(self, source_loader, val_transform, target)

    def get_parameters(self, base_lr: float = 1.0) -> list[dict[str, Any]]:
        """Two groups for an optimizer: the backbone's parameters, and the rest.

        Args:
            base_lr: The learning rate of the rest.

        Example:
            optimizer = torch.optim.SGD(classifier.get_parameters(0.01), momentum=0.9)
        """
        in_backbone = set(self.backbone.parameters())
        rest = [parameter for parameter in self.parameters() if parameter not in in_backbone]
        rest += self.attachment.method.terms.parameters() if self.attachment else []
        return [
            {"params": list(self.backbone.parameters()), "lr": base_lr * (0.1 if self.finetune else 1.0)},
            {"params": rest, "lr": base_lr},
        ]

    def attach(
        self,
        source_loader: Any,
        val_transform: Any,
        steps: int,
        pseudo_labeler: Any = None,
        *,
        target: Any = None,
        **settings: Any,
    ) -> Any:
        """For a loop that cannot make the calls: `forward` calls the labeler and `extra_loss`, and `eval` projects.

        It returns an endless iterator of source batches, with which each of the classifier's inputs must begin.
        `state_dict` then also holds the step and the labeler's state, so that the loop can resume.

        Args:
            source_loader: A DataLoader over any Dataset of (image, label) pairs.
            val_transform: Any deterministic function from one of its images to an input (C, H, W), such as a
                `Compose` or a `Preprocessing`. None if the items are inputs already.
            steps: How many source batches the whole training draws.
            pseudo_labeler: A `ConsistencyPseudoLabeler` that was given the target's Dataset.
            target: Without a pseudo-labeler, the Dataset on which `save` scores the run.
            **settings: `unknown`, `calibrate`, `image_cache_gib`, `pseudo_label_view` or `report`, as in a recipe.

        Example:
            batches = classifier.attach(source_loader, val_transform, 3000, labeler)
            source_images, labels = next(batches)
            logits, features = classifier(torch.cat([source_images, target_images]))
        """
        return _with_images("attach")(self, source_loader, val_transform, steps, pseudo_labeler, target, settings)

    def explain(self, images: Any) -> list[Any]:
        """Why each image gets its class. It needs `project` or `attach`, and explains a freshly projected copy.

        Args:
            images: A path, a PIL image, an array, a tensor, a Dataset or a list of these, before any transform.

        Example:
            (why,) = classifier.explain("mug.jpg")
            print(why.label, why.evidence[0].origin)
        """
        return _with_images("explain")(self._attached("explain"), images)

    def save(self, out: str | Path, *, overwrite: bool = False, preprocessing: Any = None) -> dict[str, Any]:
        """Write a run that `load` and every command open, and return its metrics. Training can go on afterwards.

        Args:
            out: The run's folder.
            overwrite: Replace a run that is there.
            preprocessing: How the run reads images. Needed only if the validation transform is more than a resize,
                a centre crop and a normalisation.

        Example:
            print(classifier.save("runs/mine")["target_accuracy"])
        """
        return _with_images("save")(self._attached("save"), Path(out), overwrite, preprocessing)

    def train(self, mode: bool = True) -> "DropInClassifier":
        if self.attachment is not None and not mode:
            self.attachment.before_validation()
        return super().train(mode)

    def _training_outputs(self, x: Tensor) -> HeadOutput:
        output = None if self.attachment is None else self.attachment.step(x)
        return self.outputs(x) if output is None else output

    def _attached(self, verb: str) -> Any:
        if self.attachment is None:
            raise TcplError(f"To {verb}, a classifier needs its training images. Call `project` or `attach` first.")
        return self.attachment

    def _published(self, recipe: str) -> dict[str, Any]:
        if recipe not in PAPERS:
            raise TcplError(f"A classifier's recipe is {' or '.join(PAPERS)}, not '{recipe}'.")
        head, options = PAPERS[recipe]
        if self.head_name not in (head, DropInClassifier.head_name):
            raise TcplError(f"{recipe} has the {head} head, and this classifier has the {self.head_name} head.")
        self.head_name = head
        return options

    def _new_head(self) -> Head:
        kind = HEADS[self.head_name]
        stored = self._stored_defaults.get(self.head_name, {})
        options = checked_options(kind.options_type, self._defaults | stored | self._options, self.head_name)
        head = kind(self.backbone.out_features, self.num_classes, options)
        if isinstance(head, ExampleHead):
            head.reserve()
        return head

    def _replicate_for_data_parallel(self) -> Any:
        if self.training and self.attachment is not None and self.attachment.batches is not None:
            raise TcplError(
                "DataParallel would split the source batch among GPUs. Use one, or DistributedDataParallel."
            )
        return super()._replicate_for_data_parallel()

    def __getstate__(self) -> dict[str, Any]:
        progress = self._progress if self.attachment is None else self.attachment.progress()
        return super().__getstate__() | {"_progress": progress}  # since an attachment is not pickled

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """All is tensors, as tllib requires. `head_defaults` are those of the release that trained the head."""
        destination[f"{prefix}format"] = torch.tensor(FORMAT)
        if self._stored_defaults:
            text = json.dumps(self._stored_defaults).encode()
            destination[f"{prefix}head_defaults"] = torch.tensor(list(text), dtype=torch.uint8)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        own = taken(state_dict, prefix)
        if own.get("format") != FORMAT:
            own = _with_images("migrate")("drop-in", own, "The state dictionary")
        del own["format"]
        self._progress, text = taken(own, "progress."), own.pop("head_defaults", None)
        defaults = {} if text is None else json.loads(bytes(text.tolist()))
        if defaults != self._stored_defaults and any(key.startswith("head.") for key in own):
            self._stored_defaults = defaults
            _replace_in_place(self.head, self._new_head())
        state_dict.update({prefix + key: value for key, value in own.items()})
        if self.attachment is not None:
            self.attachment.load(self._progress)
        super()._load_from_state_dict(state_dict, prefix, *others)


def _add_progress(classifier: Any, state: State, prefix: str, metadata: Any) -> None:
    """Last, and as copies: an EMA pairs two dictionaries in order, and writes into one of them."""
    progress = classifier._progress if classifier.attachment is None else classifier.attachment.progress()
    state.update({f"{prefix}progress.{name}": value.clone() for name, value in progress.items()})


def taken(state: State, prefix: str) -> State:
    """Remove the entries under `prefix`, and return them without it."""
    return {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}


def _replace_in_place(module: nn.Module, other: nn.Module) -> None:
    """`module` becomes `other` and keeps its parameter objects, since an optimizer may hold them already."""
    other.to(next(module.parameters())).train(module.training)
    for name, parameter in list(other.named_parameters()):
        owner, _, leaf = name.rpartition(".")
        kept = module.get_parameter(name)
        kept.data, kept.grad = parameter.data, None
        setattr(other.get_submodule(owner), leaf, kept)
    vars(module).update({name: value for name, value in vars(other).items() if "hook" not in name})


class DropInMDDClassifier(DropInClassifier):
    """For mdd.py. Training mode gives logits (B, C) and adversarial logits (B, C), and `step()` ramps the reversal.

    `classifier(x, return_features=True)` gives the features as a third output, for the labeler and `extra_loss`.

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
        pool_layer: Callable[[Tensor], Tensor] | None = None,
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

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *others)
        first: Any = self.adversary.classifier[0]
        if first.in_features != self.features_dim:  # the head was trained under other defaults
            _replace_in_place(first, nn.Linear(self.features_dim, first.out_features))
        for name, value in self.adversary.state_dict(prefix=f"{prefix}adversary.").items():
            if self._stored_defaults and state_dict.get(name, value).shape != value.shape:
                state_dict[name] = value

    def forward(self, x: Tensor, return_features: bool = False) -> Any:
        if not self.training:
            return super().forward(x)
        output = self._training_outputs(x)
        outputs = output.logits, self.adversary.adversarial_logits(output.features)
        return (*outputs, output.features) if return_features else outputs


class PrototypeClassifier(DropInClassifier):
    """TCPL's prototype head, for your own loop or for dann.py, cdan.py and their kin.

    A class's score is z_c = scale · Σ_m max_b cos(b, p_cm), over the image's patches b and the class's M prototypes.
    From images (B, 3, H, W), training mode gives z (B, C) and features (B, `features_dim`), and eval mode gives z. The
    arguments are `DropInClassifier`'s. After Gao, Ma and Xu, arXiv 2310.08071.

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

    A class's score is P_c = mean of value · (cosine + 1) / 2, over the k best slots of its bank. From images
    (B, 3, H, W), training mode gives a linear classifier's logits (B, C) and features (B, `features_dim`), and eval
    mode gives P (B, C). The arguments are `DropInClassifier`'s. After Zhang, Yao, Qiu and Mei, arXiv 2211.08249.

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
