"""onnxruntime gives what torch gives, for any batch size."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from synthetic import CLASSES

from tcpl_plugin import load
from tcpl_plugin.heads import HEADS
from tcpl_plugin.heads.evidence import EvidenceHead
from tcpl_plugin.runs.reader import StoredRun


@pytest.mark.parametrize("head", HEADS)
def test_outputs_match_and_the_metadata_is_enough_to_use_them(tcpl, trained, target, tmp_path, head):
    assert tcpl("export", trained(head), "--out", tmp_path / "model.onnx").status == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["classes"] == CLASSES

    how, run = metadata["preprocessing"], StoredRun(trained(head), "cpu")
    for paths in (sorted(target.glob("*/*"))[::stride] for stride in (24, 5)):
        resized = [Image.open(path).resize((how["resize"],) * 2, Image.Resampling.BILINEAR) for path in paths]
        images = ((np.stack(resized) / 255 - how["mean"]) / how["std"]).transpose(0, 3, 1, 2).astype(np.float32)
        names = [output.name for output in session.get_outputs()]
        outputs = dict(zip(names, session.run(None, {"images": images}), strict=True))
        np.testing.assert_allclose(outputs["scores"], run.classifier(torch.from_numpy(images)), atol=1e-4, rtol=0)
        predictions = load(trained(head)).predict(paths)
        assert [CLASSES[label] for label in outputs["label"]] == [p.label for p in predictions]
        np.testing.assert_allclose(outputs["confidence"], [p.confidence for p in predictions], atol=1e-3)
        np.testing.assert_allclose(
            outputs["probabilities"], [[*p.probabilities.values()] for p in predictions], atol=1e-3
        )
        if issubclass(HEADS[head], EvidenceHead):
            maps = run.classifier.backbone(torch.from_numpy(images))
            for name, part in run.classifier.head.evidence(maps, torch.from_numpy(outputs["label"]))._asdict().items():
                if part is not None:
                    np.testing.assert_allclose(outputs[f"evidence_{name}"], part, atol=1e-4, rtol=0)
            unit = f"{CLASSES[outputs['label'][0]]}:{outputs['evidence_units'][0, 0]}"
            assert (trained(head) / "evidence" / metadata["evidence_images"][unit]).is_file()
