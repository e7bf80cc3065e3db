"""A run as an ONNX model whose outputs include the evidence."""

import json
import logging
import warnings
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from tcpl_plugin.data.scaling import FIXED_SCALES
from tcpl_plugin.heads.evidence import EvidenceHead, evidence_images
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.utils import signatures
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.outputs import Output

PREPROCESSING_STEPS = (
    "if deeper than 8 bits, map the range in `scale` to 0..255; "
    "RGB; resize to resize x resize (antialiased, by `interpolation`); crop the central size x size; "
    "divide by 255; subtract mean; divide by std; float32 NCHW"
)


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


def export(run: StoredRun, out: Path) -> None:
    if find_spec("onnxscript") is None:
        raise TcplError("Export needs two more packages: pip install onnx onnxscript")
    output = Output("export", [run.folder.model, *run.inputs()], signatures.unrecorded(out, signatures.ONNX_MODEL))
    output.check(out)
    run.classifier.backbone.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    model, size = _WithEvidence(run.classifier).eval(), run.card.preprocessing.size
    example = torch.zeros(2, 3, size, size, device=run.device)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the operators of packages that we do not use
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            model,
            (example,),
            input_names=["images"],
            output_names=list(model.named_outputs(example)),
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    keys = evidence_images(run.classifier.head)
    names = run.unit_names(run.units_in_use()) if keys else []
    scale = FIXED_SCALES[0] if run.card.scales is None else run.card.scales["target"]
    metadata = {
        "classes": run.card.classes.predicted_names if run.card.unknown else run.card.classes.names,
        "preprocessing": asdict(run.card.preprocessing) | {"scale": asdict(scale), "steps": PREPROCESSING_STEPS},
        "evidence_images": {name: run.store.picture(*key).name for name, key in zip(names, keys, strict=True)},
    }
    program.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    with output.writing(out) as partial:
        program.save(partial, external_data=False)
