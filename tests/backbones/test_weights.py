"""`--weights` loads the checkpoints that people have, or says how far they are from fitting."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from synthetic import differing

from tcpl_plugin import TcplError
from tcpl_plugin.backbones import create_backbone


@pytest.fixture(scope="module")
def state():
    return timm.create_model("test_resnet").state_dict()


def under(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def others(state):
    return {key: tensor + 1 for key, tensor in state.items()}


FORMS = {
    "lightning": lambda s: {"epoch": 3, "state_dict": under("model.", s)},
    "moco": lambda s: {"state_dict": under("module.encoder_k.", others(s)) | under("module.encoder_q.", s)},
    "tutorial": lambda s: {"model_state_dict": s, "optimizer_state_dict": {"state": {0: {"step": torch.ones(())}}}},
    "tllib": lambda s: under("backbone.", s) | {"head.weight": torch.ones(3, 4)},
    "compiled": lambda s: {"a": [{"b": under("_orig_mod.module.", s)}]},
    "averaged": lambda s: {"state_dict": others(s), "state_dict_ema": s},
    "with bystanders": lambda s: {"net": s, "best": np.float64(0.5), "all": np.ones(2), "args": Namespace(at=Path())},
}


@pytest.mark.parametrize("form", FORMS)
def test_checkpoints_as_people_save_them(state, tmp_path, capsys, form):
    torch.save(FORMS[form](state), tmp_path / "last.ckpt")
    loaded = create_backbone("test_resnet", 32, weights=tmp_path / "last.ckpt").network.state_dict()
    assert differing(loaded, {key: state[key] for key in loaded}) == []
    count = sum("num_batches" not in key for key in loaded)
    assert f"Loaded {count} of {count} tensors" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_a_run_of_ours(train, trained, name):
    frozen = train(weights=trained("linear") / name, head="linear", freeze_backbone=True, pseudo_labels=False)
    assert {key.partition(".")[0] for key in differing(frozen, trained("linear"))} == {"head", "confidence"}
    with pytest.raises(TcplError, match="Give --backbone small-cnn"):
        create_backbone("test_resnet", 32, weights=trained("linear") / name)


def test_a_transformer_saved_at_another_size_is_converted(tmp_path):
    state = timm.create_model("test_vit").state_dict()
    save_file(under("model.", state), tmp_path / "vit.safetensors")
    loaded = create_backbone("test_vit", 32, weights=tmp_path / "vit.safetensors").network.state_dict()
    assert differing(loaded, {key: state[key] for key in loaded}) == ["pos_embed"]


@pytest.mark.parametrize(
    ("change", "wanted", "message"),
    [
        (lambda s: {"stray": torch.ones(1)}, "test_resnet", r": 0 of the backbone's \d+ tensors match"),
        (lambda s: s, "test_vit", r": 0 of the backbone's \d+ tensors match"),
        (lambda s: {k: s[k] for k in s if "layer4" not in k}, "test_resnet", r"tensors match, and 'layer4\.0\."),
        (lambda s: s | {"layer1.1.bn1.bias": torch.ones(1)}, "test_resnet", r"it has 1 more, such as 'layer1\.1\."),
    ],
    ids=["one tensor", "another family", "shallower", "deeper"],
)
def test_a_file_that_does_not_fit(state, tmp_path, change, wanted, message):
    torch.save(change(state), tmp_path / "weights.pth")
    with pytest.raises(TcplError, match=message):
        create_backbone(wanted, 32, weights=tmp_path / "weights.pth")


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def test_objects_are_never_built_and_damage_is_named(state, tmp_path):
    torch.save({"model": state, "extra": Trap(tmp_path / "ran")}, file := tmp_path / "weights.pth")
    with pytest.raises(TcplError, match="holds a Python object"):
        create_backbone("test_resnet", 32, weights=file)
    assert not (tmp_path / "ran").exists()
    file.write_bytes(file.read_bytes()[:999])
    with pytest.raises(TcplError, match=r"weights\.pth is damaged"):
        create_backbone("test_resnet", 32, weights=file)
