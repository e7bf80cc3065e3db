"""A user's module as the backbone, given or registered."""

import shutil

import pytest
import timm
import torch
from PIL import Image
from synthetic import CLASSES, TINY, StopAt, differing, flags
from torch import nn

from tcpl_plugin import TcplError, load, register_backbone
from tcpl_plugin.backbones import create_backbone, own
from tcpl_plugin.runs.reader import StoredRun


class Net(nn.Module):
    def __init__(self, width=16, slope=0.0):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, width, 4, 4), nn.BatchNorm2d(width)
        self.second, self.third, self.slope = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1), slope
        self.third.weight = self.second.weight

    def forward(self, images):
        maps = nn.functional.leaky_relu(self.norm(self.first(images)), self.slope)
        maps = self.third(self.second(maps))
        return maps, maps.view(len(maps), -1).view(*maps.shape[:2], -1).amax(2)  # no channels-last tensor allows it


class Giving(nn.Conv2d):
    def __init__(self, output):
        super().__init__(3, 8, 4, 4)
        self.output = output

    def forward(self, images):
        return self.output(super().forward(images))


def new_process():
    own.GIVEN.clear()
    own.BACKBONES._parts.clear()


@pytest.fixture(autouse=True)
def forgotten():
    torch.manual_seed(0)
    yield
    new_process()


def test_a_module_trains_as_a_copy_and_is_needed_to_open_its_run(train, refused, target, tmp_path):
    module, image = Net(), Image.open(target / "mug" / "2-0.png")
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    out = train(backbone=module, steps=40, **{"optimizer.lr": 5e-3})
    assert differing(module.state_dict(), before) == []
    expected = load(out).predict(image)
    new_process()
    assert "build the same Net and pass it as backbone=" in refused("evaluate", out, target)

    run = load(out, backbone=Net())
    assert run.predict(image) == expected
    assert run.evaluate(target)["accuracy"] >= 90
    assert CLASSES[run.model(run.transform(image)[None]).argmax()] == "mug"
    assert run.explain(image)[0].rest == pytest.approx(0, abs=1e-4)
    with pytest.raises(TcplError, match=r"they differ in 'first\.bias'"):
        load(out, backbone=Net(width=8))
    with pytest.raises(TcplError, match="computes something else"):
        load(out, backbone=Net(slope=0.5))
    assert load(train(from_run=out, source=None, backbone=Net())).evaluate(target)["accuracy"] >= 90


def test_a_timm_model_opens_by_its_name_unless_it_was_changed(train):
    module, images = timm.create_model("test_vit", img_size=32).eval(), torch.randn(2, 3, 32, 32)
    settings = {"image_size": 32, "steps": 1, "freeze_backbone": True, "head": "linear"}
    plain = train(backbone=module, **settings)
    changed = train(backbone=timm.create_model("test_vit", img_size=32, global_pool="max"), **settings)
    new_process()
    expected = module.forward_head(module.forward_features(images), pre_logits=True)
    torch.testing.assert_close(load(plain).model.encode(images).pooled, expected)
    with pytest.raises(TcplError, match="build the same VisionTransformer"):
        load(changed)


def test_the_cache_tells_modules_apart_by_their_code(train, tmp_path, monkeypatch):
    first, second = Net(), Net(slope=0.5)
    second.load_state_dict(first.state_dict())
    train(backbone=first, freeze_backbone=True)
    after_the_first = train(backbone=second, freeze_backbone=True)
    monkeypatch.setenv("TCPL_CACHE", str(tmp_path))
    assert differing(train(backbone=second, freeze_backbone=True), after_the_first) == []


@pytest.mark.parametrize("frozen", [False, True])
def test_resuming(train, tmp_path, frozen):
    module, settings = Net(), {"freeze_backbone": frozen, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, backbone=module, callbacks=[StopAt(3)], **settings)
    if frozen:
        with pytest.raises(TcplError, match="the module was"):
            train(tmp_path, backbone=Net(), **settings)
    train(tmp_path, backbone=module if frozen else Net(), **settings)
    assert differing(tmp_path, train(backbone=module, **settings)) == []


def test_a_registered_backbone_has_its_flag_and_takes_a_weights_file(tcpl, refused, source, target, tmp_path):
    asked, saved = [], Net()
    register_backbone("my-net", lambda pretrained: asked.append(pretrained) or Net())
    torch.save(saved.state_dict(), tmp_path / "net.pt")
    command = ["train", "--source", source, "--target", target, *flags(TINY), "--backbone=my-net", "--pretrained"]
    assert tcpl(*command, "--out", tmp_path / "run").status == 0
    assert tcpl("evaluate", tmp_path / "run", target).status == 0
    assert asked == [True, False]
    shutil.rmtree(tmp_path / "run")
    assert tcpl(*command, "--out", tmp_path / "run", "--weights", tmp_path / "net.pt", "--freeze-backbone").status == 0
    stored = StoredRun(tmp_path / "run", "cpu").classifier.backbone.network.module
    assert differing(stored.state_dict(), saved.state_dict()) == []
    new_process()
    assert "register_backbone('my-net', ...)" in refused("evaluate", tmp_path / "run", target)


@pytest.mark.parametrize(("name", "build"), [("resnet18", Net), ("small-cnn", Net), ("a/b", Net), ("mine", Net())])
def test_an_unfit_registration_is_refused(name, build):
    with pytest.raises(TcplError, match=f"'{name}'"):
        register_backbone(name, build)
    assert not own.BACKBONES


def test_tokens_vectors_and_input_statistics():
    images, tokens = torch.randn(2, 3, 16, 16), Giving(lambda maps: maps.flatten(2).mT)
    tokens.pretrained_cfg = {"mean": [0.1] * 3, "std": [0.2] * 3}
    backbone = create_backbone(own.name_of(tokens), 16)
    assert torch.equal(backbone(images), nn.Conv2d.forward(tokens, images))
    assert (backbone.preprocessing.mean, backbone.preprocessing.std) == ((0.1,) * 3, (0.2,) * 3)
    backbone = create_backbone(own.name_of(Giving(lambda maps: maps.amax((2, 3)))), 16)
    assert (backbone(images).shape, backbone.preprocessing.mean) == ((2, 8, 1, 1), timm.data.IMAGENET_DEFAULT_MEAN)


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (Giving(lambda maps: {"out": maps}), "gives a dict"),
        (Giving(lambda maps: (maps, maps)), "must be pooled vectors"),
        (Giving(lambda maps: maps + torch.rand_like(maps)), "the same features twice"),
        (nn.Conv2d(4, 8, 3), "gives no features for a 16-pixel image"),
        (nn.Identity(), "an nn.Module with weights"),
    ],
)
def test_an_unfit_module_is_refused_with_the_reason(train, module, reason):
    with pytest.raises(TcplError, match=reason):
        train(backbone=module)


def test_cells_out_of_order_are_pointed_out(caplog):
    create_backbone(own.name_of(Net()), 16)
    assert not caplog.text
    create_backbone(own.name_of(Giving(lambda maps: maps.flip(3))), 16)
    assert "do not seem to be in the image's order" in caplog.text


def test_a_run_of_a_named_backbone_takes_no_module(train):
    with pytest.raises(TcplError, match="needs no module"):
        load(train(steps=1), backbone=Net())
