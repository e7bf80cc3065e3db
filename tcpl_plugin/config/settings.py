"""The settings of the training loop and of its optimizer."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, create_model
from pydantic.fields import FieldInfo

from tcpl_plugin.backbones.lora import LoraOptions
from tcpl_plugin.backbones.timm_models import BUILT_IN
from tcpl_plugin.data.scaling import Range
from tcpl_plugin.data.views import MEMORY_GIB
from tcpl_plugin.labelers.criteria import CommitteeOptions
from tcpl_plugin.labelers.proposal import AUTO, LABELERS
from tcpl_plugin.nn.augment import AugmentOptions
from tcpl_plugin.nn.losses import TsallisOptions
from tcpl_plugin.nn.registry import HEADS, LOSSES
from tcpl_plugin.utils.devices import Precision
from tcpl_plugin.utils.errors import TcplError, bulleted, suggestion
from tcpl_plugin.utils.options import Options

FOR_ANY_LABELER = ("committee.refreshes", "committee.weight")
LAYOUT_KEYS = ("path_column", "label_column", "class_level")
READING_KEYS = ("data_root", "skip_bad", *LAYOUT_KEYS, "pixel_range", "target_pixel_range")
DATA_KEYS = ("source", "target", "labels", "from_run", "test", "dataset", *READING_KEYS)
ColumnName = Annotated[str, Field(coerce_numbers_to_str=True)]


class OptimizerOptions(Options):
    name: Literal["adamw", "sgd"] = "adamw"
    """AdamW, or SGD with momentum."""
    lr: float = Field(default=1e-3, gt=0)
    """Learning rate of the head, before the schedule."""
    backbone_factor: float = Field(default=0.1, ge=0)
    """A pretrained backbone's learning rate, as a multiple of the head's."""
    weight_decay: float = Field(default=0.01, ge=0)
    """Weight decay."""
    momentum: float = Field(default=0.9, gt=0, lt=1)
    """SGD's momentum."""
    nesterov: bool = True
    """Whether SGD's momentum is Nesterov's."""
    schedule: Literal["cosine", "inverse", "staged", "constant"] = "cosine"
    """cosine: down to 0. inverse: tllib's (1 + gamma · step)^-power. staged: a tenth at each fifth of the run."""
    gamma: float | None = Field(default=1e-3, ge=0)
    """Of the inverse schedule. null is 10 / steps, as in the DANN and SHOT papers."""
    power: float = Field(default=0.75, ge=0)
    """Of the inverse schedule."""
    warmup: float = Field(default=0, ge=0, le=1)
    """Share of the steps over which the learning rate rises in a line to the schedule's."""


class TrainingOptions(Options):
    steps: int = Field(default=3000, ge=1)
    """Training steps."""
    epochs: float | None = Field(default=None, gt=0)
    """Passes over the source, in place of a count of steps."""
    source_free_epochs: float = Field(default=0, ge=0)
    """End with this many passes over the target alone, and the head's classifier frozen, as SHOT does."""
    batch_size: int = Field(default=32, ge=2)
    """Images of each domain in a step, in each process."""
    seed: int = Field(default=0, ge=0)
    """Seed of the starting weights, the batches and the views."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    precision: Precision = "auto"
    """Of the backbone. auto is bf16 where the processor has it, and else fp16 on a GPU and fp32 on a CPU."""
    compile: bool | None = None
    """Compile the step. By default: on a GPU, when the backbone trains for 1,000 steps or more."""
    source_view: Literal["weak", "strong"] = "weak"
    """The view of the source that is trained on."""
    freeze_batch_norm: bool = False
    """While a pretrained backbone trains, its batch norm keeps the statistics that it started with."""
    optimizer: OptimizerOptions = OptimizerOptions()


def _rising(limits: Range) -> Range:
    if limits[0] >= limits[1]:
        raise ValueError("should be LOW,HIGH, with LOW below HIGH")
    return limits


PixelRange = Annotated[Range, AfterValidator(_rising)]


def several(paths: tuple[Path, ...] | Path | None) -> tuple[Path, ...]:
    return (paths,) if isinstance(paths, Path) else paths or ()


class TrainedBy(Options):
    """The record of a loop that is not ours. A run that has one states only the settings that were used."""

    script: str | None = None
    arguments: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    """Those of `tcpl tllib`."""
    tllib_commit: str | None = None
    task: str | None = None


class Config(TrainingOptions):
    """`build_config` makes a subclass that has a section for each registered head and loss."""

    source: tuple[Path, ...] | Path | None = None
    """Labelled images: a folder of class folders, an image list or a CSV file; or several such domains."""
    target: tuple[Path, ...] | Path | None = None
    """Images to adapt to, in one place or several. Any labels only score the finished run."""
    labels: tuple[Path, ...] | Path | None = None
    """Labelled images of the target's domain to train on: filled-in files of `tcpl suggest`, or a run's labels."""
    from_run: Path | None = None
    """A run to go on from, with its labels, and its settings unless flags change them. It needs no source."""
    test: Path | None = None
    """Other labelled images of the target's domain, on which the finished run is scored too."""
    dataset: str | None = None
    """office31, office-home, visda or domainnet: take its published settings, and tllib's letters for its domains."""
    data_root: Path | None = None
    """The folder of that dataset; or where the files of the image lists lie, if not where the lists say."""
    skip_bad: bool = False
    """Leave out images that are missing, unreadable, labelled twice or in both domains, with a warning."""
    path_column: ColumnName | None = None
    """A table's column of image paths, by title or by number from 1."""
    label_column: ColumnName | None = None
    """A table's column of classes, by title or by number from 1."""
    class_level: int | None = Field(default=None, ge=1)
    """The level of sub-folders that holds the classes, where several could. 1 is the first that tells images apart."""
    pixel_range: PixelRange | None = None
    """The values that are black and white in 16-bit and floating-point images. By default, measured."""
    target_pixel_range: PixelRange | None = None
    """The same for the target, if it differs from the source."""
    head: str = "examples"
    """The classifier on top of the backbone."""
    alignment: str | tuple[str, ...] = "none"
    """Losses that draw the domains together."""
    pseudo_labels: bool = True
    """Train on the labels that the labeler gives the target."""
    labeler: str = AUTO
    """auto is our clustering, or the best labeler on --labels. committee is the consistency pseudo-labeler."""
    class_shares: Literal["unknown", "even"] = "unknown"
    """even: you know that the target has every class in about equal numbers. Adapting can then be bolder."""
    pseudo_label_view: Literal["auto", "weak", "strong"] = "auto"
    """auto is strong, except on a frozen backbone without the committee, where each image is encoded only once."""
    unknown: bool = False
    """The target may hold images of other classes. They are predicted as (unknown), and not trained on."""
    calibrate: bool = True
    """Take confidence from the nearest target images. Off, it is the head's own, which adapting inflates."""
    backbone: str = "resnet50.a1_in1k"
    """A timm model's name, a Hugging Face model's (with a slash) or a registered one's. In Python, also a module."""
    weights: Path | None = None
    """A checkpoint that holds the backbone's weights, or a run, in place of a download."""
    pretrained: bool = True
    """Off: start the backbone from random weights, unless a weights file is given. small-cnn, dtn and lenet do."""
    pooled_output: bool = True
    """Use a transformer's own class token or attention pool. Off: the mean of its patches."""
    text: bool = True
    """Let a backbone that reads text (SigLIP, CLIP) use the names of the classes."""
    class_names: Path | None = None
    """A CSV file of class,text: what to tell such a backbone in place of the classes' own names."""
    freeze_backbone: bool = False
    """Train only the head, on cached feature maps, with the short schedule that all recipes share."""
    tune: Literal["none", "lora", "all"] | None = None
    """The backbone's weights that train. none is --freeze-backbone; lora trains adapters. By default, all."""
    preprocessing: Literal["model", "tllib"] = "model"
    """Resize and crop as the backbone's makers do, or as tllib does: to a square, bilinear, and 7/8 of that."""
    image_size: int | None = Field(default=None, ge=8, le=2048)
    """Side of the model's input, in pixels. By default, the backbone's own."""
    crop_fraction: float | None = Field(default=None, ge=0.25, le=1)
    """Images are resized to image_size / crop_fraction, then cropped. By default, the backbone's own."""
    holdout: float = Field(default=0, ge=0, le=0.5)
    """Share of the source kept out of the batches, to calibrate the linear classifier that rejection is compared to."""
    image_cache_gib: float = Field(default=MEMORY_GIB, ge=0)
    """Decoded images kept for each domain. A domain that fits stays on the device; a larger one is streamed."""
    report: bool = True
    """Write report/index.html at the end."""
    augment: AugmentOptions = AugmentOptions()
    lora: LoraOptions = LoraOptions()
    committee: CommitteeOptions = CommitteeOptions()
    tsallis: TsallisOptions = TsallisOptions()
    trained_by: TrainedBy = TrainedBy()

    @property
    def sources(self) -> tuple[Path, ...]:
        return several(self.source)

    @property
    def starts_trained(self) -> bool:
        return self.pretrained or self.weights is not None or self.from_run is not None

    @property
    def uses_committee(self) -> bool:
        return self.pseudo_labels and self.labeler == "committee"

    @property
    def alignments(self) -> list[str]:
        names = [self.alignment] if isinstance(self.alignment, str) else self.alignment
        return [name for name in dict.fromkeys(names) if name != "none"]

    def __reduce__(self) -> tuple[Any, ...]:
        return build_config, (flattened(self.model_dump()),)

    @property
    def inputs(self) -> list[Path | None]:
        return [*self.sources, *several(self.target), *several(self.labels), self.test, self.weights, self.class_names]

    @property
    def task_name(self) -> str:
        if self.trained_by.script:
            return " ".join(filter(None, [self.trained_by.script, self.trained_by.task, *self.trained_by.options]))
        sides = {"source": self.sources or several(self.from_run), "target": several(self.target)}
        return "→".join("+".join(path.stem for path in side) or role for role, side in sides.items())

    def with_steps(self, source_images: int, target_images: int, processes: int = 1) -> Self:
        """With the count of steps that `epochs` stands for, if that is set."""
        if self.epochs is None:
            return self
        images = self.epochs * source_images + self.source_free_epochs * target_images
        return self.model_copy(update={"steps": math.ceil(images / (self.batch_size * processes))})

    def section(self, name: str) -> Any:
        """The options of a head or a loss."""
        return getattr(self, name)


def config_type() -> type[Config]:
    parts: Any = tuple(HEADS.items()), tuple(LOSSES.items()), tuple(LABELERS)
    return _with_sections(*parts)


@functools.cache
def _with_sections(heads: Any, losses: Any, labelers: Any) -> type[Config]:
    fields: dict[str, Any] = {name: (part.options_type, part.options_type()) for name, part in heads + losses}
    head, loss = (Literal[tuple(names)] for names in (dict(heads), ["none", *dict(losses)]))  # type: ignore[misc]
    fields["head"] = head, Config.model_fields["head"]
    fields["alignment"] = loss | tuple[loss, ...], Config.model_fields["alignment"]  # type: ignore[valid-type]
    fields["labeler"] = Literal[(AUTO, *labelers)], Config.model_fields["labeler"]
    return create_model("Config", __base__=Config, **fields)


def setting_fields(options: type[Options] | None = None, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting, by its dotted key."""
    for name, field in (options or config_type()).model_fields.items():
        if isinstance(field.default, Options):
            yield from setting_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def flattened(settings: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys. A hyphen in a key is read as an underscore, as in the flags."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = prefix + str(name).replace("-", "_")
        key = "from_run" if key == "from" else key  # as the flag is spelt
        flat |= flattened(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return flat


def with_implied(settings: dict[str, Any]) -> dict[str, Any]:
    """These settings, and those that follow from them, so that a weaker recipe cannot cancel them."""
    implied: dict[str, Any] = {}
    if any(key.startswith(("committee.", "tsallis.")) and key not in FOR_ANY_LABELER for key in settings):
        implied["labeler"] = "committee"
    if settings.get("tune"):
        implied["freeze_backbone"] = settings["tune"] == "none"
    if "freeze_backbone" in settings:
        implied["tune"] = None
    if "steps" in settings:
        implied["epochs"] = None
    return implied | settings


def check_keys(settings: dict[str, Any], where: str) -> None:
    known = [key for key, _ in setting_fields()]
    unknown = [f"'{key}'.{suggestion(key, known)}" for key in settings if key not in known]
    if unknown:
        raise TcplError(
            f"Unknown settings in {where}:{bulleted(unknown)}\n`tcpl train --help` lists all that there are, and "
            "CHANGELOG.md those that have gone. A part of your own must be registered first."
        )


def build_config(settings: dict[str, Any]) -> Config:
    """A checked configuration from dotted keys."""
    check_keys(settings, "the arguments")
    if settings.get("backbone") in list(BUILT_IN):  # which have no published weights
        settings = {"pretrained": False} | settings
    nested: dict[str, Any] = {}
    for key, value in with_implied(settings).items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        config = config_type().model_validate(nested)
    except ValidationError as error:
        faults: dict[str, list[str]] = {}
        for fault in error.errors():
            key = next(key for depth in (1, 2) if (key := ".".join(map(str, fault["loc"][:depth]))) in settings)
            faults.setdefault(key, []).append(fault["msg"].removeprefix("Input ").removeprefix("Value error, "))
        lines = [f"{key} is {settings[key]!r}, but {' or '.join(reasons)}" for key, reasons in faults.items()]
        raise TcplError(f"Some settings have values that cannot be used:{bulleted(lines)}") from error
    proposers = ["model", *LABELERS]
    if config.committee.proposer not in proposers:
        raise TcplError(f"committee.proposer is '{config.committee.proposer}', but should be {' or '.join(proposers)}.")
    if config.tune is not None and config.freeze_backbone != (config.tune == "none"):
        raise TcplError(
            f"tune is {config.tune}, and freeze_backbone is {'on' if config.freeze_backbone else 'off'}: they disagree "
            "on whether the backbone trains. Give --tune alone: none, lora or all."
        )
    return config
