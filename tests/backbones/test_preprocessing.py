"""Our input tensor is the one that the model's own library makes."""

from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from timm.models._hub import save_for_hf

from tcpl_plugin import load
from tcpl_plugin.backbones import create_backbone
from tcpl_plugin.backbones.preprocessing import as_config, from_config, from_processor
from tcpl_plugin.data.feature_cache import Encoder
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.training.encoding import preprocessing_of

SIZES = [(64, 64), (97, 64), (50, 131), (23, 20), (203, 150), (66, 65)]


def pictures():
    random = np.random.default_rng(1)
    return [Image.fromarray(random.integers(256, size=(h, w, 3), dtype=np.uint8)) for w, h in SIZES]


def settings(**changes):
    return SimpleNamespace(**{"preprocessing": "model", "image_size": None, "crop_fraction": None} | changes)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("share", "interpolation"), [(0.95, "bicubic"), (0.7, "nearest"), (1.15, "lanczos")])
def test_each_of_timms_crops(mode, share, interpolation):
    config = {"input_size": (3, 48, 48), "crop_pct": share, "crop_mode": mode, "interpolation": interpolation}
    config |= {"mean": (0.1, 0.5, 0.7), "std": (0.3, 0.2, 0.9)}
    ours, theirs = from_config(config), timm.data.create_transform(**config)
    for picture in pictures():
        torch.testing.assert_close(ours(picture), theirs(picture), atol=1e-5, rtol=0)
    assert from_config(as_config(ours)) == ours


@pytest.mark.parametrize("size", [None, 40])
def test_a_timm_folder_brings_its_own(tmp_path, size):
    own = {"input_size": (3, 64, 64), "mean": (0.2, 0.3, 0.4), "std": (0.5, 0.1, 0.2), "crop_pct": 0.8}
    save_for_hf(timm.create_model("test_resnet", pretrained_cfg_overlay=own), tmp_path, safe_serialization=True)
    config = timm.data.resolve_data_config({"img_size": size}, model=timm.create_model(f"local-dir:{tmp_path}"))
    assert tuple(config["mean"]) == own["mean"]
    ours = preprocessing_of(settings(image_size=size), create_backbone("test_resnet", size, weights=tmp_path))
    for picture in pictures():
        torch.testing.assert_close(ours(picture), timm.data.create_transform(**config)(picture), atol=1e-5, rtol=0)


SQUARE = {"height": 40, "width": 40}
PROCESSORS = [
    ("EfficientNet", {"size": SQUARE, "resample": 0, "image_std": [0.48, 0.47, 0.46]}),
    ("EfficientNet", {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5, "include_top": False}),
    ("ConvNext", {"size": {"shortest_edge": 40}, "crop_pct": 0.8}),
    ("ConvNext", {"size": {"shortest_edge": 384}}),
    ("Bit", {"size": {"shortest_edge": 47}, "crop_size": SQUARE}),
    ("DeiT", {"size": {"height": 47, "width": 47}, "crop_size": SQUARE}),
    ("Levit", {"size": {"shortest_edge": 40}, "crop_size": SQUARE}),
    ("PoolFormer", {"size": {"shortest_edge": 40}, "crop_size": SQUARE}),
    ("ViT", {"size": SQUARE, "do_normalize": False}),
]


@pytest.mark.parametrize(("family", "options"), PROCESSORS)
def test_image_processors(family, options):
    processor = getattr(transformers, f"{family}ImageProcessor")(**options)
    ours = from_processor(processor, family)
    for picture in pictures():
        theirs = processor(images=picture, return_tensors="pt")["pixel_values"][0]
        torch.testing.assert_close(ours(picture), theirs, atol=5e-5, rtol=0)


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_run_trains_on_its_librarys_input_and_keeps_it(train, target, tmp_path, monkeypatch, library):
    if library == "timm":
        own = {"input_size": (3, 40, 40), "mean": (0.2, 0.3, 0.4), "std": (0.5, 0.1, 0.2), "crop_pct": 0.7}
        model = timm.create_model("test_resnet", pretrained_cfg_overlay=own | {"interpolation": "lanczos"})
        save_for_hf(model, tmp_path, safe_serialization=True)
        backbone, theirs = "test_resnet", timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
    else:
        config = transformers.EfficientNetConfig(width_coefficient=0.1, depth_coefficient=0.1, hidden_dim=128)
        transformers.EfficientNetModel(config).save_pretrained(tmp_path)
        (processor := transformers.EfficientNetImageProcessor(**PROCESSORS[0][1])).save_pretrained(tmp_path)
        backbone, theirs = str(tmp_path), lambda image: processor(images=image, return_tensors="pt").pixel_values[0]
    encoded, encode = [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda self, images: encoded.append(images) or encode(self, images))
    unset = dict.fromkeys(["image_size", "crop_fraction"])
    run = load(train(backbone=backbone, weights=tmp_path, freeze_backbone=True, head="linear", steps=1, **unset))
    wanted = theirs(Image.open(target / "mug" / "2-0.png"))
    assert (torch.cat(encoded) - wanted).abs().flatten(1).amax(1).min() < 5e-5
    for picture in pictures():
        torch.testing.assert_close(run.transform(picture), theirs(picture), atol=5e-5, rtol=0)


def test_settings_change_it():
    backbone = create_backbone("test_resnet", pretrained=False)
    own = backbone.preprocessing
    assert (own.size, own.resize, own.crop_mode) == (160, 168, "center")
    assert preprocessing_of(settings(), backbone) == own
    assert preprocessing_of(settings(crop_fraction=0.5), backbone).resize == 320
    assert preprocessing_of(settings(preprocessing="tllib"), backbone) == Preprocessing(256, 224, own.mean, own.std)
    stored = Preprocessing(23, 20, [0] * 3, [1] * 3, "bicubic")
    assert preprocessing_of(settings(), backbone, stored) == stored


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_a_box_is_carried_back_to_its_pixels(mode):
    picture = Image.new("RGB", (300, 120))
    picture.paste("white", (130, 30, 180, 90))
    preprocessing = Preprocessing(110, 100, [0] * 3, [1] * 3, crop_mode=mode)
    rows, columns = (preprocessing(picture)[0] > 0.5).nonzero().T.tolist()
    box = [edge / 100 for edge in (min(columns), min(rows), max(columns) + 1, max(rows) + 1)]
    found = np.array(preprocessing.in_whole_image(box, picture.size)) * (picture.size * 2)
    assert found == pytest.approx([130, 30, 180, 90], abs=2)
    assert (preprocessing.seen(picture.size)[1] < 0) == (mode == "border")


def test_a_thin_strip_is_not_blown_up():
    strip = Image.new("RGB", (2_000_000, 1), "white")
    assert Preprocessing(256, 224, [0] * 3, [1] * 3, crop_mode="center")(strip).min() == 1


def test_a_processor_without_a_square_is_said_to_be_replaced(capsys):
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 40, "longest_edge": 90})
    ours = from_processor(processor, "detr")
    assert (ours.resize, ours.size, ours.crop_mode) == (40, 40, "squash")
    assert "whole images are resized" in capsys.readouterr().err
