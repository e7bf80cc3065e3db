"""Hugging Face models are probed, loaded without side effects, and read the names of classes. All are built here."""

import functools
import hashlib
import io
import shutil
import string
from pathlib import Path

import huggingface_hub
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from synthetic import CLASSES, differing

from tcpl_plugin import TcplError, load
from tcpl_plugin.backbones import create_backbone, hub, hugging_face, text
from tcpl_plugin.backbones.text import read_class_names
from tcpl_plugin.training.labelling import labelling_of

TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = TOWER | {"image_size": 32, "patch_size": 8}
TEXT = TOWER | {"vocab_size": 64, "max_position_embeddings": 32, "bos_token_id": 0, "eos_token_id": 1}
MODELS = {
    "siglip": {"vision_config": VISION, "text_config": TEXT},
    "clip": {"vision_config": VISION, "text_config": TEXT, "projection_dim": 8},
    "vit_mae": VISION,
    "dinov2": VISION | {"use_swiglu_ffn": True},
    "mobilevit": {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 6 + [16], "num_attention_heads": 2},
    "dinov3_convnext": {"hidden_sizes": [8, 8, 8, 16], "depths": [1] * 4},
    "bert": TOWER | {"vocab_size": 8},
}
TEXTS = ["a photo of a mug.", "A Chair"]


def write_tokenizer(kind, folder):
    letters = [*string.ascii_lowercase, "."]
    if kind == "clip":
        words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
        transformers.CLIPTokenizer({word: number for number, word in enumerate(words)}, []).save_pretrained(folder)
    elif kind == "siglip":
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(letters), model_writer=(pieces := io.BytesIO()), model_type="char", minloglevel=2
        )
        (folder / "spiece.model").write_bytes(pieces.getvalue())
        transformers.SiglipTokenizer(str(folder / "spiece.model")).save_pretrained(folder)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A model with random weights, and the folder that holds it."""

    @functools.cache
    def build(kind):
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(kind)
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **MODELS[kind])).eval()
        model.save_pretrained(folder)
        processor = transformers.MobileViTImageProcessor if kind == "mobilevit" else transformers.ViTImageProcessor
        processor().save_pretrained(folder)
        write_tokenizer(kind, folder)
        return model, str(folder)

    return build


def test_an_mae_sees_all_its_patches_in_order(published):
    (mae, folder), images = published("vit_mae"), torch.randn(2, 3, 32, 32)
    mae.config.mask_ratio = 0.0
    output = mae(images)  # shuffled, with the way back
    expected = output.last_hidden_state[:, 1:].gather(1, output.ids_restore[:, :, None].expand(-1, -1, 16))
    torch.testing.assert_close(create_backbone(folder, 32).eval()(images).flatten(2).mT, expected)


@pytest.mark.parametrize("kind", ["mobilevit", "dinov3_convnext"])
def test_convolutional_hybrids_give_their_last_maps(published, kind):
    (model, folder), images = published(kind), torch.randn(2, 3, 128, 128)
    maps = create_backbone(folder, 128).eval()(images)
    assert maps.shape == (2, 16, 4, 4)
    if kind == "mobilevit":  # which was trained on BGR
        torch.testing.assert_close(maps, model(images.flip(1)).last_hidden_state, rtol=1e-4, atol=0)
    else:
        torch.testing.assert_close(maps.flatten(2).mT, model(images).last_hidden_state[:, 1:])


@pytest.mark.parametrize(
    ("order", "reason"),
    [(lambda: torch.randperm(16), "the same features twice"), (lambda: torch.arange(16) * 7 % 16, "image's order")],
)
def test_shuffled_patches_are_refused(published, monkeypatch, order, reason):
    as_maps = hugging_face.as_maps
    monkeypatch.setattr(hugging_face, "as_maps", lambda tokens, network: as_maps(tokens[:, order()], network))
    with pytest.raises(TcplError, match=reason):
        create_backbone(published("vit_mae")[1], 32)


def test_a_model_whose_file_lacks_layers_is_refused(published, tmp_path):
    file = shutil.copytree(published("dinov2")[1], tmp_path / "model") / "model.safetensors"
    save_file({key: part.clone() for key, part in load_file(file).items() if "query" not in key}, tmp_path / "less")
    (tmp_path / "less").replace(file)
    with pytest.raises(TcplError, match="lack 1 of its layers"):
        create_backbone(str(file.parent), 32)


def test_a_model_that_reads_no_images_is_refused(published):
    with pytest.raises(TcplError, match="gives no features for a 32-pixel image"):
        create_backbone(published("bert")[1], 32)


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_the_cosines_are_the_models_own(published, monkeypatch, kind):
    (model, folder), images = published(kind), torch.randn(3, 3, 32, 32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer([one.lower() for one in TEXTS], padding="max_length", max_length=32, return_tensors="pt")
    output = model(input_ids=tokens.input_ids, pixel_values=images)
    expected, pooled = output.image_embeds @ output.text_embeds.T, create_backbone(folder, 32).encode(images).pooled
    assert not torch.allclose(*expected.T)
    torch.testing.assert_close(read_class_names(folder, TEXTS)(pooled), expected)
    monkeypatch.setattr(text, "_embedded", None)  # the second time, they are cached
    torch.testing.assert_close(read_class_names(folder, TEXTS)(pooled), expected)


def test_class_names_reach_the_labeler(published, assembled, tmp_path, caplog):
    def scorer(**settings):
        training = assembled(**{"backbone": folder, "pretrained": True, "image_size": 32} | settings).training
        return labelling_of(training).inputs.text

    folder, pooled, file = published("siglip")[1], torch.randn(2, 16), tmp_path / "names.csv"
    file.write_text("class,text\nmug,cup\n")
    expected = read_class_names(folder, [f"a photo of a {name}." for name in ("back pack", "café chair", "cup")])
    assert torch.equal(scorer(class_names=file)(pooled), expected(pooled))
    assert scorer(text=False) is None
    assert scorer(class_names=file, backbone="small-cnn") is None
    assert "--class-names is unused" in caplog.text


def test_a_foundation_run_is_the_same_from_a_warm_cache_and_needs_no_text_model(published, train, target, tmp_path):
    folder = shutil.copytree(published("siglip")[1], tmp_path / "siglip")
    settings = {"recipe": "foundation", "backbone": str(folder), "pretrained": True, "image_size": 32, "steps": 2}
    cold = train(**settings)
    assert differing(train(**settings), cold) == []
    shutil.rmtree(folder)
    run = load(cold)
    assert not [name for name in run.model.state_dict() if "text" in name]
    assert run.explain(target / "mug" / "2-0.png")[0].label in CLASSES
    with pytest.raises(TcplError, match="add --text off"):
        train(from_run=cold, source=None, image_size=32, backbone=str(folder), pretrained=True)


@pytest.mark.parametrize("kind", ["dinov2", "vit_mae"])
def test_weights_are_stored_under_their_published_names(published, tmp_path, kind):
    folder, images = published(kind)[1], torch.randn(2, 3, 32, 32)
    backbone = create_backbone(folder, 32).eval()
    state = hugging_face.portable_state(backbone)
    assert {name.removeprefix("network.model.") for name in state} == set(load_file(f"{folder}/model.safetensors"))
    assert state.keys() != backbone.state_dict().keys()  # or this would show nothing

    opened = create_backbone(folder, 32, pretrained=False, blueprint=backbone.blueprint).eval()
    opened.load_state_dict(state)
    assert torch.equal(opened(images), backbone(images))
    save_file({f"backbone.{name}": tensor for name, tensor in state.items()}, tmp_path / "run.safetensors")
    assert torch.equal(create_backbone(folder, 32, weights=tmp_path / "run.safetensors").eval()(images), opened(images))
    with pytest.raises(RuntimeError, match="Missing key"):
        opened.load_state_dict({name: tensor for name, tensor in state.items() if "query" not in name})


def test_a_stored_run_has_none_of_the_librarys_private_names(published, train):
    folder = published("dinov2")[1]
    run = train(backbone=folder, pretrained=True, image_size=32, head="linear", freeze_backbone=True, steps=1)
    prefix, stored = "backbone.network.model.", load_file(run / "model.safetensors")
    names = {name.removeprefix(prefix) for name in stored if name.startswith(prefix)}
    assert names == set(load_file(f"{folder}/model.safetensors"))
    assert not differing(load(run).model.backbone.state_dict(), create_backbone(folder, 32).state_dict())


def test_adapters_are_merged(published, train):
    folder = published("siglip")[1]
    settings = {"backbone": folder, "pretrained": True, "image_size": 32, "head": "linear"}
    stored = load(train(**settings, tune="lora", steps=2, pseudo_labels=False)).model.backbone.state_dict()
    changed = differing(stored, create_backbone(folder, 32).state_dict())
    assert {stored[name].ndim for name in changed} == {2}


@pytest.mark.parametrize("package", ["transformers", "sentencepiece"])
def test_a_missing_package_is_named_with_its_extra(published, monkeypatch, package):
    monkeypatch.setattr(hub, "find_spec", lambda name: name != package or None)
    with pytest.raises(TcplError, match=rf"needs {package}\. Install tcpl-plugin with its extra: \[hf\]"):
        read_class_names(published("siglip")[1], ["never read before"])


@pytest.fixture
def pickled_on_the_hub(published, monkeypatch, tmp_path):
    """A hub inside this process, with one model that has no safetensors file."""
    http, (model, folder) = huggingface_hub.utils._http, published("vit_mae")
    torch.save(model.state_dict(), weights := io.BytesIO())
    files = {file.name: file.read_bytes() for file in Path(folder).glob("*.json")}
    files["pytorch_model.bin"] = weights.getvalue()

    def answer(request):
        body, headers = files.get(request.url.path.rpartition("/")[2]), {"X-Repo-Commit": "0" * 40}
        if body is None:
            return http.httpx2.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        return http.httpx2.Response(200, headers=headers | {"ETag": hashlib.sha1(body).hexdigest()}, content=body)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    client = functools.partial(http.httpx2.Client, transport=http.httpx2.MockTransport(answer))
    monkeypatch.setattr(http, "_GLOBAL_CLIENT_FACTORY", client)
    monkeypatch.setattr(http, "_GLOBAL_CLIENT", None)
    return model


def test_loading_asks_for_no_conversion(pickled_on_the_hub, monkeypatch):
    class Thread:
        def __init__(self, target, **_):
            self.start = lambda: started.append(target.__name__)

    started = []
    monkeypatch.setattr("transformers.modeling_utils.Thread", Thread)
    assert differing(create_backbone("some/mae", 32).network.model.state_dict(), pickled_on_the_hub.state_dict()) == []
    assert started == []
    transformers.AutoModel.from_pretrained("some/mae")
    assert started == ["auto_conversion"]
