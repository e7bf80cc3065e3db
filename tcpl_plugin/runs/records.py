"""What a run stores: its model, its checkpoint, its user's labels, and what it keeps of its two domains."""

import json
import pickle
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor, nn

from tcpl_plugin.backbones import Backbone, create_backbone
from tcpl_plugin.backbones.backbone import alike
from tcpl_plugin.backbones.hugging_face import portable_state
from tcpl_plugin.backbones.lora import merged
from tcpl_plugin.backbones.own import how_to_bring
from tcpl_plugin.data.domains import Domain
from tcpl_plugin.data.images import jpeg_bytes, thumbnail
from tcpl_plugin.data.scaling import Scale
from tcpl_plugin.nn.head import DOMAINS, SOURCE, Head, evidence_images
from tcpl_plugin.nn.registry import HEADS
from tcpl_plugin.runs.folder import RUN_OUTPUT, RunFolder
from tcpl_plugin.runs.migrate import migrate
from tcpl_plugin.training.classifier import Classifier, Confidence, ModelCard
from tcpl_plugin.training.task import DIGEST_LENGTH, Label, Labels
from tcpl_plugin.utils import FORMAT, ranks
from tcpl_plugin.utils.errors import TcplError, damaged
from tcpl_plugin.utils.files import FullDiskError
from tcpl_plugin.utils.progress import progress_bar

METADATA_KEY = "tcpl"

END_OF_A_JPEG = b"\xff\xd9"
Copy = tuple[bytes, Path, str | None]
"""A small picture, and its original's path and digest."""


def save_model(file: Path, classifier: Classifier, card: ModelCard) -> None:
    backbone = classifier.backbone
    if isinstance(backbone, Backbone) and backbone.is_own:
        card = card.model_copy(update={"sample": backbone.sample(card.preprocessing.size).tolist()})
    state = portable_state(classifier.on(merged(backbone)))
    # Copied, since safetensors refuses tied weights.
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()}
    with RUN_OUTPUT.writing(file) as partial:
        partial.write_bytes(save(tensors, {METADATA_KEY: card.model_dump_json()}))


def load_model(file: Path, device: torch.device, module: nn.Module | None = None) -> tuple[Classifier, ModelCard]:
    """`module` is for a run that was trained on a user's own backbone."""
    try:
        with safe_open(file, "pt") as stored:
            description = json.loads((stored.metadata() or {}).get(METADATA_KEY, "{}"))
        # Read, not mapped: Windows cannot replace a file while any tensor maps it.
        description = migrate("model", description | {"tensors": load(file.read_bytes())}, file)
        tensors = description.pop("tensors")
        card = ModelCard.model_validate(description)
        if card.head not in HEADS:
            raise TcplError(
                f"{file} has the head '{card.head}', which is not registered here. "
                "Import the code that registers it before opening the run."
            )
        size, blueprint = card.preprocessing.size, card.blueprint or {}  # never None, which would download
        backbone = create_backbone(
            card.backbone, size, pretrained=False, blueprint=blueprint, pooled_output=card.pooled_output, module=module
        )
        head_type = HEADS[card.head]
        if backbone.is_own:
            _check_own(backbone, tensors, card, file)
        head = head_type(backbone.out_features, len(card.classes.names), head_type.options_type(**card.head_options))
        parts = {name.partition(".")[2]: part for name, part in tensors.items() if name.startswith("confidence.")}
        classifier = Classifier(backbone, head, Confidence(**parts) if parts else None, card.unknown)
        classifier.load_state_dict(tensors)
    except TcplError:
        raise
    except (SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise TcplError(f"{file} is damaged. Restore it from a copy. ({str(error)[:200]})") from error
    backbone.placed(device)
    return classifier.to(device).eval().requires_grad_(False), card


def _check_own(backbone: Backbone, tensors: dict[str, Tensor], card: ModelCard, file: Path) -> None:
    stored = {name.removeprefix("backbone."): part for name, part in tensors.items() if name.startswith("backbone.")}
    ours, theirs = ({(name, part.shape) for name, part in state.items()} for state in (stored, backbone.state_dict()))
    if ours != theirs:
        fault = f"they differ in '{min(ours ^ theirs)[0].removeprefix('network.').removeprefix('module.')}'"
    else:
        backbone.load_state_dict(stored)
        if alike(backbone.sample(card.preprocessing.size), torch.tensor(card.sample)):
            return
        fault = "with the same weights, this one computes something else"
    raise TcplError(f"{file} was trained on another '{card.backbone}': {fault}. {how_to_bring(card.backbone)}")


def save_checkpoint(file: Path, state: dict[str, Any]) -> None:
    try:
        with RUN_OUTPUT.writing(file) as partial, partial.open("wb") as stream:
            torch.save({"format": FORMAT, **state}, stream)
    except (FullDiskError, OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        raise TcplError(
            f"Could not write {file}; is the disk full? An earlier checkpoint is still whole: "
            f"make room and add --resume. ({error})"
        ) from error


def load_checkpoint(file: Path) -> dict[str, Any]:
    try:
        state = torch.load(file, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, KeyError, pickle.UnpicklingError) as error:
        raise TcplError(
            f"{file} is damaged. Restore it from a copy, or delete it and start again with --overwrite."
        ) from error
    return migrate("checkpoint", state, file)


@dataclass(frozen=True)
class StoredLabels:
    folder: RunFolder

    def read(self) -> dict[str, Label]:
        """Empty for a run that was given none."""
        file = self.folder.labels
        if not file.is_file():
            return {}
        try:
            rows = migrate("labels", json.loads(file.read_bytes()), file)["labels"]
            return {
                row["digest"]: Label(
                    row["label"], row["round"], Path(row["path"]), self._copy(row["digest"]), row["drawn"]
                )
                for row in rows
            }
        except (json.JSONDecodeError, UnicodeError, TypeError, KeyError) as error:
            raise damaged(file) from error

    def write(self, labels: Labels, images: Domain | None = None) -> None:
        """`images` has one for each label. It is needed only for those that no run has a copy of."""
        for row, (digest, label) in enumerate(labels.items()):
            if label.copy is not None and label.copy.is_file():
                RUN_OUTPUT.write_bytes(self._copy(digest), label.copy.read_bytes())
            elif images is not None:
                RUN_OUTPUT.write_bytes(self._copy(digest), jpeg_bytes(thumbnail(images.paths[row], images.scale)))
        rows = [
            {"digest": digest, "label": label.name, "round": label.round, "path": str(label.path), "drawn": label.drawn}
            for digest, label in labels.items()
        ]
        if rows:
            RUN_OUTPUT.write_text(self.folder.labels, json.dumps({"format": FORMAT, "labels": rows}, indent=1))

    def _copy(self, digest: str) -> Path:
        return self.folder.labels.with_name(f"{digest[:DIGEST_LENGTH]}.jpg")


def write_source_features(file: Path, features: Tensor, labels: Tensor) -> None:
    RUN_OUTPUT.write_bytes(file, save({"features": features.half(), "labels": labels}, {"format": str(FORMAT)}))


def read_source_features(file: Path) -> tuple[Tensor, Tensor] | None:
    """None if the run has none: its owner may remove the file."""
    try:
        stored = load(file.read_bytes())
        return stored["features"].float(), stored["labels"]
    except FileNotFoundError:
        return None
    except (SafetensorError, KeyError) as error:
        raise damaged(file) from error


@dataclass(frozen=True)
class TargetRecord:
    """What a run knows of particular images, by the start of their digests."""

    baseline_name: str | None = "source-only"
    baseline_description: str | None = "a classifier trained on the source alone"
    """Both are None if the run has no fair baseline."""
    baseline: dict[str, int] = field(default_factory=dict)
    """The baseline's class for each target and test image. Empty if the run is its own baseline."""
    answers: dict[str, int] = field(default_factory=dict)
    """The run's class for each target image."""
    source: list[str] = field(default_factory=list)
    """The source's images, and those of the runs that this one goes on from."""
    labelled: list[str] = field(default_factory=list)
    """The images whose labels were trained on, by this run or by one that it goes on from."""
    held_out: list[str] = field(default_factory=list)
    """The test images."""
    pruned: list[str] = field(default_factory=list)
    """Labelled images that were removed from the evidence. One may be named by its path instead."""

    def write(self, file: Path) -> None:
        RUN_OUTPUT.write_text(file, json.dumps({"format": FORMAT, **asdict(self)}))

    @classmethod
    def read(cls, file: Path) -> "TargetRecord":
        """Empty for a run that has none."""
        try:
            stored = migrate("record", json.loads(file.read_bytes()), file)
            return cls(**{name: value for name, value in stored.items() if name != "format"})
        except FileNotFoundError:
            return cls()
        except (json.JSONDecodeError, UnicodeError, TypeError, KeyError) as error:
            raise damaged(file) from error

    def predictions_before(self, digests: list[str]) -> list[int | None]:
        return [self.baseline.get(digest[:DIGEST_LENGTH]) for digest in digests]


class EvidenceStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._paths_file = folder / "paths.json"
        self._digests_file = folder / "digests.json"

    def write(
        self,
        head: Head,
        images: Sequence[Sequence[tuple[Path, Scale]]],
        originals: Mapping[Path, Path] | None = None,
        digests: Sequence[str] = (),
    ) -> None:
        """`images` are each domain's, as the head counts them, and `digests` those of the labelled ones.

        The images in `originals` are another run's copies already.
        """

        def copy(domain: int, image: int) -> Copy:
            path, scale = images[domain][image]
            digest = digests[image] if digests and domain == SOURCE else None
            if originals and path in originals:
                return path.read_bytes(), originals[path], digest
            return (_shrunk if digest else _shrunk.__wrapped__)(path, scale, digest), path, digest

        self._fill(head, copy)

    def copy_from(self, other: "EvidenceStore", head: Head) -> None:
        """Take over the pictures that the head still points to, and no others."""
        self._fill(head, lambda *key: (other.picture(*key).read_bytes(), other.original(*key), other.digest(*key)))

    def check(self, head: Head) -> None:
        """Each picture must be there and whole. Decoding thousands would take longer than most commands do."""
        for key in set(evidence_images(head)):
            self.original(*key)
            file = self.picture(*key)
            if not file.is_file() or not file.read_bytes().endswith(END_OF_A_JPEG):
                raise damaged(file)

    def picture(self, domain: int, image: int) -> Path:
        return self.folder / _name(domain, image)

    def original(self, domain: int, image: int) -> Path:
        """Where the image lay when the run was trained."""
        path = self._paths.get(_name(domain, image))
        if path is None:
            raise damaged(self._paths_file)
        return Path(path)

    def digest(self, domain: int, image: int) -> str | None:
        """Of the original, if the run has it on record."""
        return self._digests.get(_name(domain, image))

    def _fill(self, head: Head, copy: Callable[[int, int], Copy]) -> None:
        keys, paths, digests = sorted(set(evidence_images(head))), {}, {}
        with ThreadPoolExecutor(ranks.cores()) as threads, progress_bar("copying evidence", len(keys)) as advance:
            for key, (picture, path, digest) in zip(keys, threads.map(lambda key: copy(*key), keys), strict=True):
                RUN_OUTPUT.write_bytes(self.picture(*key), picture)
                paths[_name(*key)], digests[_name(*key)] = str(path), digest
                advance(1)
        RUN_OUTPUT.write_text(self._digests_file, json.dumps(digests, indent=0))
        RUN_OUTPUT.write_text(self._paths_file, json.dumps(paths, indent=0))

    @cached_property
    def _paths(self) -> dict[str, str]:
        return _read(self._paths_file)

    @cached_property
    def _digests(self) -> dict[str, str]:
        return _read(self._digests_file) if self._digests_file.exists() else {}


@lru_cache(maxsize=4096)
def _shrunk(path: Path, scale: Scale, digest: str | None) -> bytes:
    """Remembered by its digest, since the runs of a comparison copy the same images."""
    return jpeg_bytes(thumbnail(path, scale))


def _name(domain: int, image: int) -> str:
    return f"{DOMAINS[domain]}-{image}.jpg"


def _read(file: Path) -> dict[str, str]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise damaged(file) from error
