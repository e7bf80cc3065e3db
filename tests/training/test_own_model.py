"""A classifier that comes with the weights or the module is the baseline, with exactly its own answers."""

from argparse import Namespace

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from synthetic import TINY
from timm.models._hub import save_for_hf
from torch import nn

from tcpl_plugin import TcplError
from tcpl_plugin.backbones import create_backbone, own
from tcpl_plugin.backbones.weights import backbone_named_by
from tcpl_plugin.config.settings import build_config
from tcpl_plugin.training.encoding import preprocessing_of, starting_backbone
from tcpl_plugin.training.own_model import class_order, own_model
from tcpl_plugin.training.task import read_task

INPUT = {"input_size": (3, 32, 32), "mean": (0.2, 0.3, 0.4), "std": (0.5, 0.1, 0.2), "crop_pct": 0.8}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    yield
    own.GIVEN.clear()


@pytest.fixture
def task(source, target):
    return read_task(build_config(TINY | {"source": source, "target": target}))


def inputs(domain, transform):
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in domain.paths])


def timm_transform(model):
    return timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))


@torch.no_grad()
def teach(model, layer, task, transform, order=(0, 1, 2)):
    """Fit the last layer to the source by least squares, with class k at output order[k]."""
    seen = []
    with layer.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].flatten(1))):
        model.eval()(inputs(task.source, transform))
    vectors, wanted = seen[0].double(), torch.eye(3).double()[torch.tensor(order)[task.labels]]
    centred = vectors - vectors.mean(0)
    gram = centred.T @ centred
    weight = torch.linalg.solve(gram + 1e-3 * gram.trace() * torch.eye(len(gram)), centred.T @ wanted).T
    layer.weight.copy_(weight.view_as(layer.weight))
    layer.bias.copy_(-weight @ vectors.mean(0))


def baseline(task, **settings):
    config = build_config(
        {"source": "s", "target": "t", "device": "cpu", "freeze_backbone": True, "image_size": None} | settings
    )
    config = config.model_copy(update={"crop_fraction": None})
    backbone = starting_backbone(config, torch.device("cpu"), len(task.classes.names))
    return own_model(config, task, backbone, preprocessing_of(config, backbone))


def assert_same_answers(found, task, model, transform, order=(0, 1, 2)):
    output = model(inputs(task.target, transform))
    expected = getattr(output, "logits", output).detach()[:, list(order)]
    torch.testing.assert_close(found.logits(task.target), expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "arguments", "frozen", "is_shared"),
    [
        ("test_resnet", {}, True, True),
        ("test_resnet", {}, False, False),
        ("test_resnet", {"global_pool": "catavgmax"}, True, False),
        ("test_convnext", {}, True, False),
        ("test_vit", {"img_size": 32, "global_pool": "avg"}, True, True),
    ],
)
def test_a_timm_folder(task, tmp_path, name, arguments, frozen, is_shared):
    model = timm.create_model(name, num_classes=3, pretrained_cfg_overlay=INPUT, **arguments)
    teach(model, model.get_classifier(), task, timm_transform(model))
    save_for_hf(model, tmp_path, model_args=arguments, safe_serialization=True)
    found = baseline(task, backbone=backbone_named_by(tmp_path), weights=tmp_path, freeze_backbone=frozen)
    assert_same_answers(found, task, model, timm_transform(model))
    assert isinstance(found.last_layer, nn.Linear) == is_shared


def renamed(state, old, new, prefix=""):
    return {new + key[len(old) :] if key.startswith(old) else prefix + key: part for key, part in state.items()}


FORMS = {
    "bare": lambda s: s,
    "after a dropout": lambda s: {"model": renamed(s, "fc.", "fc.1.")},
    "lightning": lambda s: {"state_dict": renamed(s, "fc.", "classifier.", "net.") | {"loss.weight": torch.ones(3)}},
    "beside another network": lambda s: {"model": s, "critic": nn.Linear(96, 1).state_dict()},
    "averaged": lambda s: {"state_dict": {key: part + 1 for key, part in s.items()}, "state_dict_ema": s},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_checkpoint_with_its_classes_in_another_order(task, tmp_path, capsys, form):
    model = timm.create_model("test_resnet", num_classes=3)
    transform = timm.data.create_transform(**timm.data.resolve_data_config({"img_size": 32}, model=model))
    teach(model, model.fc, task, transform, order=(2, 0, 1))
    torch.save(FORMS[form](model.state_dict()), tmp_path / "best.pth")
    found = baseline(task, backbone="test_resnet", weights=tmp_path / "best.pth", image_size=32)
    assert_same_answers(found, task, model, transform, order=(2, 0, 1))
    assert "output 2 is 'back_pack'" in capsys.readouterr().err


def test_timms_training_script_saves_its_flags(task, tmp_path):
    model = timm.create_model("test_resnet", num_classes=3, global_pool="max", pretrained_cfg_overlay=INPUT)
    teach(model, model.fc, task, timm_transform(model))
    flags = Namespace(model="test_resnet", gp="max", interpolation="", img_size=None, **INPUT)
    torch.save({"arch": "test_resnet", "state_dict": model.state_dict(), "args": flags}, file := tmp_path / "best.tar")
    found = baseline(task, backbone=backbone_named_by(file), weights=file)
    assert_same_answers(found, task, model, timm_transform(model))


@pytest.mark.parametrize("as_checkpoint", [False, True])
def test_torchvision(task, tmp_path, as_checkpoint):
    model, steps = torchvision.models.resnet18(num_classes=3), torchvision.transforms
    normalise = steps.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    transform = steps.Compose([steps.Resize(73), steps.CenterCrop(64), steps.ToTensor(), normalise])
    teach(model, model.fc, task, transform)
    settings = {"backbone": own.name_of(model)}
    if as_checkpoint:
        torch.save(model.state_dict(), tmp_path / "best.pth")
        settings = {"backbone": "resnet18.tv_in1k", "weights": tmp_path / "best.pth"}
    assert_same_answers(baseline(task, image_size=64, **settings), task, model, transform)


def small_classifier(outputs=3):
    pool = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout()]
    return nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), *pool, nn.Linear(16, outputs), nn.Softmax(1))


def test_a_whole_module_gives_its_maps():
    model, images = small_classifier(), torch.randn(2, 3, 16, 16)
    backbone = create_backbone(own.name_of(model), 16, class_count=3)
    torch.testing.assert_close(backbone(images), model[:2](images))
    torch.testing.assert_close(backbone.own_classifier.model.eval()(images), model.eval()[:-1](images).log_softmax(1))


def test_a_classifier_without_a_linear_layer():
    model, images = nn.Sequential(nn.Conv2d(3, 3, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten()), torch.randn(2, 3, 16, 16)
    found = create_backbone(own.name_of(model), 16, class_count=3).own_classifier.model
    torch.testing.assert_close(found(images), model(images))


def test_a_timm_module(task):
    model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=INPUT)
    teach(model, model.fc, task, timm_transform(model))
    assert_same_answers(baseline(task, backbone=own.name_of(model)), task, model, timm_transform(model))


@pytest.mark.parametrize("given_as", ["backbone", "weights", "state_dict"])
def test_a_hugging_face_classifier(task, tmp_path, given_as):
    options = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(**options, image_size=32, patch_size=8, num_labels=3)
    model, folder = transformers.ViTForImageClassification(config), tmp_path / "model"
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.3] * 3)

    def transform(image):
        return processor(images=image, return_tensors="pt").pixel_values[0]

    model.save_pretrained(tmp_path / "untrained")
    teach(model, model.classifier, task, transform)
    model.save_pretrained(folder)
    torch.save(model.state_dict(), tmp_path / "best.pth")
    for place in (folder, tmp_path / "untrained"):
        processor.save_pretrained(place)
    settings = {
        "backbone": {"backbone": str(folder)},
        "weights": {"backbone": backbone_named_by(folder), "weights": folder},
        "state_dict": {"backbone": str(tmp_path / "untrained"), "weights": tmp_path / "best.pth"},
    }
    assert_same_answers(baseline(task, **settings[given_as]), task, model, transform)


def two_layers(state):
    return renamed(state, "fc.", "fc.2.") | {"fc.0.weight": torch.eye(96), "fc.0.bias": torch.zeros(96)}


@pytest.mark.parametrize(
    ("outputs", "change", "message"),
    [
        (5, dict, "has 5 outputs and the source has 3 classes"),
        (3, dict, "It was not trained on these classes"),
        (3, two_layers, "no place for its layers (fc.0, fc.2)"),
    ],
)
def test_a_classifier_that_does_not_fit_is_said_not_to(task, tmp_path, caplog, outputs, change, message):
    torch.save(change(timm.create_model("test_resnet", num_classes=outputs).state_dict()), tmp_path / "best.pth")
    assert baseline(task, backbone="test_resnet", weights=tmp_path / "best.pth", image_size=32) is None
    assert message in caplog.text


def test_an_imagenet_classifier_gets_a_short_line(task, caplog, capsys):
    assert baseline(task, backbone=own.name_of(timm.create_model("test_resnet")), image_size=32) is None
    assert "The 1000-class classifier of 'module:ResNet' is not used." in capsys.readouterr().err
    assert not caplog.text


def test_a_few_odd_images_do_not_change_the_order():
    labels = torch.tensor([0] * 50 + [1, 1, 2, 2])
    assert class_order(torch.tensor([0] * 50 + [2, 2, 1, 1]), labels, 3).tolist() == [0, 1, 2]
    assert class_order(torch.tensor([1] * 50 + [0, 0, 2, 2]), labels, 3).tolist() == [1, 0, 2]


def test_a_checkpoint_for_one_channel(tmp_path):
    grey = {"input_size": (1, 32, 32), "mean": (0.3,), "std": (0.2,)}
    model = timm.create_model("test_resnet", in_chans=1, num_classes=3, pretrained_cfg_overlay=grey).eval()
    save_for_hf(model, tmp_path, safe_serialization=True)
    backbone = create_backbone("test_resnet", weights=tmp_path, class_count=3)
    image = Image.effect_noise((50, 40), 60)
    found = backbone.own_classifier.model.eval()(backbone.preprocessing(image)[None])
    torch.testing.assert_close(found, model(timm_transform(model)(image)[None]))

    for channels, message in [(1, "with 1 channel, and does not say"), (4, "with 4 channels")]:
        torch.save(timm.create_model("test_resnet", in_chans=channels).state_dict(), tmp_path / "bare.pth")
        with pytest.raises(TcplError, match=message):
            create_backbone("test_resnet", weights=tmp_path / "bare.pth")


@pytest.mark.usefixtures("bf16_cpu")
def test_its_answers_are_its_own_on_a_cpu_with_bf16(task, tmp_path):
    model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=INPUT)
    teach(model, model.get_classifier(), task, timm_transform(model))
    save_for_hf(model, tmp_path, safe_serialization=True)
    found = baseline(task, backbone=backbone_named_by(tmp_path), weights=tmp_path)
    assert_same_answers(found, task, model, timm_transform(model))
