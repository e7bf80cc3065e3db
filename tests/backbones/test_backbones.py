"""Convolutional and transformer backbones give maps of patches, and their runs open without a download."""

import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file

from tcpl_plugin import TcplError, load
from tcpl_plugin.backbones import create_backbone
from tcpl_plugin.runs.reader import StoredRun

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "patch_size": 8}
HUGGING_FACE = {
    "vit": (SMALL, 4),
    "dinov2": (SMALL, 4),
    "dinov2_with_registers": (SMALL, 4),
    "swin": ({"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2, "image_size": 32}, 4),
    "resnet": ({"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}, 4),
}


@pytest.mark.parametrize(
    ("name", "size", "side"),
    [
        ("resnet18", 64, 2),
        ("vit_tiny_patch16_224", 48, 3),
        ("vit_small_patch14_reg4_dinov2", 28, 2),
        ("swin_tiny_patch4_window7_224", 64, 2),
    ],
)
def test_timm_models(name, size, side):
    backbone, images = create_backbone(name, size, pretrained=False).eval(), torch.randn(2, 3, size, size)
    maps = backbone(images)
    assert maps.shape == (2, backbone.out_features, side, side)
    # timm's own way to a last feature map, which also leaves out class and register tokens.
    (expected,) = backbone.network.forward_intermediates(images, 1, norm=True, intermediates_only=True)
    torch.testing.assert_close(maps, expected)
    torch.testing.assert_close(backbone.encode(images), (maps, backbone.network(images)))


def test_an_attention_pool_is_used_only_if_its_weights_are_there(tmp_path, caplog):
    state, images = timm.create_model("test_vit3", img_size=32).state_dict(), torch.randn(2, 3, 32, 32)
    save_file(state, tmp_path / "whole.safetensors")
    save_file({key: state[key] for key in state if "attn_pool" not in key}, tmp_path / "body.safetensors")
    whole = create_backbone("test_vit3", 32, weights=tmp_path / "whole.safetensors").eval()
    torch.testing.assert_close(whole.encode(images).pooled, whole.network(images))
    body = create_backbone("test_vit3", 32, weights=tmp_path / "body.safetensors").eval()
    assert "lacks the pooling layers" in caplog.text
    torch.testing.assert_close(body.encode(images).pooled, whole(images).mean((2, 3)))


@pytest.mark.parametrize("own", [True, False])
def test_a_run_keeps_the_pooling_that_it_was_trained_with(train, own):
    run = StoredRun(train(backbone="test_vit", image_size=32, head="linear", steps=1, pooled_output=own), "cpu")
    backbone, images = run.classifier.backbone, torch.randn(2, 3, 32, 32)
    expected = backbone.network(images) if own else backbone(images).mean((2, 3))
    torch.testing.assert_close(run.classifier.encode(images).pooled, expected)


@pytest.mark.parametrize("head", ["prototype", "memory"])
def test_a_transformer_trains_and_explains(train, target, head):
    run = train(backbone="test_vit", image_size=160, head=head, steps=2)
    assert load(run).explain(target / "mug" / "2-0.png")[0].rest == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("kind", HUGGING_FACE)
def test_hugging_face_models(train, target, tmp_path, kind):
    options, side = HUGGING_FACE[kind]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options)).eval()
    model.save_pretrained(tmp_path / "model")
    transformers.ViTImageProcessor(image_mean=[0.4] * 3).save_pretrained(tmp_path / "model")
    settings = {"backbone": str(tmp_path / "model"), "pretrained": True, "image_size": 32, "freeze_backbone": True}
    out = train(**settings, steps=2, pseudo_labels=False)
    (tmp_path / "model").rename(tmp_path / "gone")

    run, images = StoredRun(out, "cpu"), torch.randn(2, 3, 32, 32)
    maps = run.classifier.backbone(images)
    assert maps.shape == (2, 16, side, side)
    assert list(run.card.preprocessing.mean) == [0.4] * 3
    expected = model(images, **{"interpolate_pos_encoding": True} if kind == "vit" else {}).last_hidden_state
    torch.testing.assert_close(maps[:, :, -1, -1], expected[:, :, -1, -1] if kind == "resnet" else expected[:, -1])
    pooled = maps.mean((2, 3)) if kind in ("swin", "resnet") else expected[:, 0]
    torch.testing.assert_close(run.classifier.encode(images).pooled, pooled)
    assert len(load(out).explain(target / "mug")) == 8


@pytest.mark.parametrize(("name", "save"), [("weights.safetensors", save_file), ("weights.pth", torch.save)])
def test_weights_from_a_file(tmp_path, name, save):
    model = timm.create_model("test_resnet")
    save({key: tensor.half() for key, tensor in model.state_dict().items()}, tmp_path / name)
    loaded = create_backbone("test_resnet", 32, pretrained=False, weights=tmp_path / name)
    assert torch.equal(loaded.network.conv1[0].weight, model.conv1[0].weight.half().float())
    with pytest.raises(TcplError, match="does not hold weights for 'resnet18'"):
        create_backbone("resnet18", 32, weights=tmp_path / name)


def test_backbones_without_a_grid_of_patches_are_pointed_out(assembled, caplog):
    assembled(backbone="resnet18", image_size=32, head="prototype")
    assert "every box is the whole image" in caplog.text
    with pytest.raises(TcplError, match="not a square grid"):
        assembled(backbone="coat_lite_tiny", image_size=224)
