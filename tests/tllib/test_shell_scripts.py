"""Every kind of command in tllib's dann.sh, cdan.sh and mdd.sh, on stand-in data and with smaller networks."""

import os
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from processes import offline, run_apart
from synthetic import CLASSES, write_domain

from tcpl_plugin import load
from tcpl_plugin.tllib.launcher import EXAMPLES

pytestmark = [pytest.mark.tllib, pytest.mark.slow]
SMALLER = {"resnet50": "resnet18", "resnet101": "resnet18", "ig_resnext101_32x8d": "test_resnet.r160_in1k"}
SMALLER |= {"vit_base_patch16_224": "test_vit", "1024": "32", "2048": "32", "51200": "64"}
SHORT = ["--scratch", "--epochs", 1, "-i", 2, "-b", 2, "-j", 0, "--log", "log", "--lr", 0.001]
DOMAINS = "amazon dslr webcam Art Clipart Product Real_World validation val imagenet-r imagenet-train"
DOMAINNET = "clipart infograph painting quickdraw real sketch"
DIGITS = {"MNIST": "mnist", "MNISTRGB": "mnist", "USPS": "usps", "SVHNRGB": "svhn"}


def kinds_of_command():
    """One for each script, dataset, network, set of flags and number of sources."""
    kinds = {}
    for name in ("dann", "cdan", "mdd") if "TLLIB_CHECKOUT" in os.environ else ():
        text = Path(os.environ["TLLIB_CHECKOUT"], EXAMPLES, f"{name}.sh").read_text().replace("\\\n", " ")
        for words in (shlex.split(line)[2:] for line in text.splitlines() if line.startswith("CUDA")):
            flags = frozenset(word for word in words if word.startswith("-"))
            dataset, network = (words[words.index(flag) + 1] for flag in ("-d", "-a"))
            kinds.setdefault((name, dataset, network, words.index("-t") - words.index("-s") - 1, flags), words)
    return [pytest.param(words, id="-".join(map(str, kind[:4]))) for kind, words in kinds.items()]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Every folder and list that any of the datasets asks for. They all name the same six images."""
    root = tmp_path_factory.mktemp("root")
    files = sorted(write_domain(root / "train", seed=0, counts=2).glob("*/*"))
    listing = "".join(f"{file} {CLASSES.index(file.parent.name)}\n" for file in files)
    (root / "image_list").mkdir()
    for name in f"{DOMAINS} {DOMAINNET} train".split():
        (root / name).mkdir(exist_ok=True)
        for split in ("", "_train", "_test"):
            (root / "image_list" / f"{name}{split}.txt").write_text(listing)
    torch.save(({name: (name, "another name") for name in CLASSES}, []), root / "meta.bin")  # torchvision's ImageNet
    for folder, name in DIGITS.items():
        shutil.copytree(root / "image_list", root / folder / "image_list")
        for images in (f"{name}_train_image", f"{name}_image"):
            (root / folder / images).mkdir()
        for split in ("train", "test", "balanced"):
            (root / folder / "image_list" / f"{name}_{split}.txt").write_text(listing)
    return root


@pytest.mark.parametrize("head", ["prototype", "memory"])
@pytest.mark.parametrize("words", kinds_of_command())
def test_it_writes_a_run(checkout, root, tmp_path, words, head):
    script, _, *its = (SMALLER.get(word, word) for word in words)
    ours = ["--recipe", f"{Path(script).stem}-{head}", "--report", "off"]
    command = ["tllib", *ours, "--", checkout / EXAMPLES / script, root, *its, *SHORT]
    status, printed = run_apart(*command, output=tmp_path / "out", prepare=offline)
    assert status == 0, printed[-3000:]
    assert load(tmp_path / "log").explain(root / "train" / "mug")[0].evidence
    shutil.rmtree(tmp_path / "log")
