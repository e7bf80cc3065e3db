"""onnxruntime gives what torch gives, for any batch size."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from synthetic import CLASSES
from torch import nn

from tcpl_plugin import TcplError, load
from tcpl_plugin.nn.head import EvidenceHead
from tcpl_plugin.nn.registry import HEADS
from tcpl_plugin.runs.export import export
from tcpl_plugin.runs.reader import StoredRun


@pytest.mark.parametrize("head", HEADS)
def test_outputs_match_and_the_metadata_is_enough_to_use_them(tcpl, trained, target, tmp_path, head):
    ended = tcpl("export", trained(head), "--out", tmp_path / "model.onnx")
    assert ended.status == 0
    assert "embeddings of target images" in ended.out
    assert ("that its evidence cites" in ended.out) == issubclass(HEADS[head], EvidenceHead)
    content = (tmp_path / "model.onnx").read_bytes()
    for path in (target.parent, trained(head), Path(torch.__file__).parent, "tcpl_plugin", '.py"'):
        assert str(path).encode() not in content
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


class Counting(nn.Conv2d):
    def forward(self, images):
        return super().forward(images).reshape(len(images), 8, 4, 4)


class OneByOne(nn.Conv2d):
    def forward(self, images):
        return torch.stack([nn.Conv2d.forward(self, image) for image in images])


def whole_classifier():
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


@pytest.mark.parametrize(
    "build", [lambda: Counting(3, 8, 4, 4), pytest.param(whole_classifier, marks=pytest.mark.slow)]
)
def test_a_users_own_backbone_takes_any_batch(train, tmp_path, build):
    run = StoredRun(train(backbone=build(), steps=2), "cpu")
    export(run, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.get_inputs()[0].shape == ["batch", 3, 16, 16]
    for images in (torch.randn(count, 3, 16, 16) for count in (1, 5)):
        (scores,) = session.run(["scores"], {"images": images.numpy()})
        np.testing.assert_allclose(scores, run.classifier(images), atol=1e-4, rtol=0)


def test_a_backbone_that_fixes_the_batch_is_refused(train, tmp_path):
    run = StoredRun(train(backbone=OneByOne(3, 8, 4, 4), steps=2, head="linear"), "cpu")
    with pytest.raises(TcplError, match="works on a fixed number of images"):
        export(run, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_large_model_names_its_second_file(tcpl, trained, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 1000)
    ended = tcpl("export", trained("linear"), "--out", tmp_path / "a" / "model.onnx")
    assert str(tmp_path / "a" / "model.onnx.data") in ended.out
    assert sorted(file.name for file in (tmp_path / "a").glob("[!.]*")) == ["model.onnx", "model.onnx.data"]
    session = onnxruntime.InferenceSession((tmp_path / "a").rename(tmp_path / "moved") / "model.onnx")
    assert session.run(["scores"], {"images": np.zeros((1, 3, 16, 16), np.float32)})[0].shape == (1, 3)
