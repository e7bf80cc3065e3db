"""A run as an ONNX model whose outputs include the evidence."""

import json
import logging
import warnings
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from tcpl_plugin.backbones.hub import in_brief
from tcpl_plugin.nn.head import EvidenceHead, evidence_images
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.utils.devices import without_tf32
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.outputs import Output

RESIZING = {
    "squash": "resize to `resize` x `resize`",
    "center": "resize the shorter side to `resize`, keeping the aspect ratio and rounding down",
    "border": "resize the longer side to `resize`, keeping the aspect ratio, and pad with the colour `mean`",
}


class _WithEvidence(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def named_outputs(self, images: Tensor) -> dict[str, Tensor]:
        head, encoded = self.classifier.head, self.classifier.encode(images)
        decision = self.classifier.decide(encoded, head(encoded))
        outputs = {"scores": decision.scores, "label": decision.labels, "confidence": decision.confidence}
        if isinstance(head, EvidenceHead):
            evidence = head.evidence(encoded, decision.scores.argmax(1))._asdict()
            outputs |= {f"evidence_{name}": part for name, part in evidence.items() if part is not None}
        return outputs | {"probabilities": decision.probabilities}

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named_outputs(images).values())


def export(run: StoredRun, out: Path) -> list[Path]:
    """Write the model, for any batch size. Returns the files, since weights over 1.5 GiB go to a second one."""
    if find_spec("onnxscript") is None:
        raise TcplError("Export needs two more packages: pip install onnx onnxscript")
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    output = Output("export", [run.folder.model, *run.inputs()])
    output.check(out)
    program = _traced(run)
    ClearMetadataAndDocStringPass()(program.model)  # the exporter notes a stack trace, with its paths, on every node
    program.model.metadata_props.update({name: json.dumps(value) for name, value in _metadata(run).items()})
    out.parent.mkdir(parents=True, exist_ok=True)
    # Under its final name, since the model refers to its second file by a name made from its own.
    with TemporaryDirectory(dir=out.parent) as folder:
        program.save(Path(folder, out.name), external_data=False)
        files = sorted(out.with_name(file.name) for file in Path(folder).iterdir())
        output.check(*files)
        for file in reversed(files):
            with output.writing(file) as partial:
                Path(folder, file.name).replace(partial)
    return files


def image_contents(run: StoredRun) -> str:
    """A sentence on what the exported file holds of any image."""
    held, confidence = [], run.classifier.confidence
    cited = evidence_images(run.classifier.head)
    if cited:
        held.append(f"feature vectors of the {len(cited):,} images that its evidence cites")
    if confidence is not None and confidence.keys is not None:
        held.append(f"{len(confidence.keys):,} embeddings of target images and of class means, for its confidence")
    if not held:
        return "It holds no picture, no image's path and no image's features."
    return (
        f"It holds no picture and no image's path. It does hold {', and '.join(held)}. "
        "Such vectors can show roughly what an image looked like."
    )


@without_tf32()  # torch.export fails on flags that disagree, and changes those that it reads
def _traced(run: StoredRun) -> Any:
    run.classifier.backbone.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    model = _WithEvidence(run.classifier).eval()
    size = run.card.preprocessing.size
    example = (torch.zeros(2, 3, size, size, device=run.device),)
    shapes = ({0: torch.export.Dim.AUTO},)
    names = list(model.named_outputs(*example))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the operators of packages that we do not use
    fault = "its backbone works on a fixed number of images"
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        # The quick way of tracing takes `len(images)` for a constant. The strict way does not, but reads less code.
        for strict in (False, True):
            try:
                traced = torch.export.export(model, example, dynamic_shapes=shapes, strict=strict)
                if not traced.range_constraints:
                    continue
                program = torch.onnx.export(traced, input_names=["images"], output_names=names, verbose=False)
            except Exception as error:  # each stage of the exporter has its own
                fault = in_brief(error)
            else:
                assert program is not None
                shape: Any = program.model.graph.inputs[0].shape
                program.rename_axes({shape[0]: "batch"})
                return program
    raise TcplError(f"'{run.card.backbone}' cannot be exported to ONNX for any batch size: {fault}")


def _metadata(run: StoredRun) -> dict[str, Any]:
    card, keys = run.card, evidence_images(run.classifier.head)
    names = run.unit_names(run.units_in_use()) if keys else []
    scale = card.scales["target"]
    steps = (
        "if deeper than 8 bits, map the range in `scale` to 0..255; RGB; "
        f"{RESIZING[card.preprocessing.crop_mode]} (antialiased, by `interpolation`); "
        "crop the central `size` x `size`; divide by 255; subtract `mean`; divide by `std`; float32 NCHW"
    )
    preprocessing = {"scale": {"integers": scale.integers, "floats": scale.floats}, "steps": steps}
    return {
        "classes": card.classes.predicted_names if card.unknown else card.classes.names,
        "preprocessing": asdict(card.preprocessing) | preprocessing,
        "evidence_images": {name: run.store.picture(*key).name for name, key in zip(names, keys, strict=True)},
    }
