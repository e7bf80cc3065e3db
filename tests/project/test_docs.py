"""The manual keeps up with the code."""

import re
import runpy
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import timm
import torch
from synthetic import TINY, flags, read_json
from torchvision.datasets import ImageFolder

import tcpl_plugin
from tcpl_plugin.config.recipes import recipe_names
from tcpl_plugin.labelers.proposal import LABELERS
from tcpl_plugin.nn.registry import HEADS
from tcpl_plugin.tllib.launcher import EXAMPLES

PROJECT = Path(__file__).parents[2]
*PARTS, IN_A_LOOP = re.findall(r"```python\n(.*?)```", (PROJECT / "docs/architecture.md").read_text("utf-8"), re.DOTALL)
CHOSEN = ["--head", "cosine", "--labeler", "nearest-mean"]


@pytest.fixture
def my_parts(tmp_path, monkeypatch):
    """The file that architecture.md tells its reader to write, imported."""
    for registry in (HEADS, LABELERS):
        monkeypatch.setattr(registry, "_parts", dict(registry._parts))
    (file := tmp_path / "my_parts.py").write_text("\n".join(PARTS))
    runpy.run_path(str(file))
    return file


def test_the_manuals_labeler_and_head_work_in_our_trainer(my_parts, tcpl, source, target, tmp_path):
    assert max(len(part.splitlines()) for part in PARTS) < 30
    settings = [*flags(TINY | {"steps": 60}), "--freeze-backbone", "--cosine.scale", 20, *CHOSEN]
    assert tcpl("train", "--source", source, "--target", target, "--out", tmp_path / "run", *settings).status == 0
    assert read_json(tmp_path / "run" / "metrics.json")["labeler"] == "nearest-mean"
    assert tcpl_plugin.load(tmp_path / "run").evaluate(source)["accuracy"] > 80


def test_they_work_in_a_loop_of_your_own(my_parts, source, target, tmp_path):
    backbone = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(backbone))
    loader = torch.utils.data.DataLoader(ImageFolder(source, transform), 6, shuffle=True)
    names = {"tcpl_plugin": tcpl_plugin, "backbone": backbone, "num_classes": 3, "steps": 3, "val_transform": transform}
    exec(IN_A_LOOP, names := names | {"source_loader": loader, "target_dataset": ImageFolder(target, transform)})
    for images, labels in islice(names["batches"], 3):
        logits, _ = names["classifier"](images)
        (torch.nn.functional.cross_entropy(logits, labels) + names["classifier"].extra_loss()).backward()
    metrics = names["classifier"].eval().save(tmp_path / "run")
    assert metrics["labeler"] == "nearest-mean"
    assert metrics["pseudo_labels_accepted"] > 0
    assert type(tcpl_plugin.load(tmp_path / "run").model.head) is HEADS["cosine"]


@pytest.mark.tllib
def test_they_work_in_a_script_of_tllib(my_parts, checkout, source, target, tmp_path):
    its = [source.parent, "-d", "Folders", "-s", source.name, "-t", target.name, "-a", "test_resnet.r160_in1k"]
    its += ["--scratch", "--train-resizing", "res.", "--val-resizing", "res.", "--resize-size", 32, "-b", 6, "-j", 0]
    command = [my_parts, "tllib", *CHOSEN, "--report", "off", "--", checkout / EXAMPLES / "dann.py", *its]
    subprocess.run(
        [sys.executable, *map(str, [*command, "--epochs", 1, "-i", 4, "--log", "log"])], cwd=tmp_path, check=True
    )
    assert read_json(tmp_path / "log" / "metrics.json")["labeler"] == "nearest-mean"
    assert type(tcpl_plugin.load(tmp_path / "log").model.head) is HEADS["cosine"]


def test_the_manual_names_every_recipe_and_every_metric(trained):
    page = (PROJECT / "docs" / "runs.md").read_text(encoding="utf-8")
    names = [*recipe_names(), *read_json(trained("linear") / "metrics.json")]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_the_api_reference_is_current_and_whole():
    writer = runpy.run_path(str(PROJECT / "docs" / "write_api.py"))
    page = writer["page"]()
    assert page == writer["FILE"].read_text(encoding="utf-8"), "Run: python docs/write_api.py"
    assert set(re.findall(r"^### (\w+)", page, re.MULTILINE)) >= {*tcpl_plugin.__all__, *tcpl_plugin.nn.__all__}


def test_every_link_leads_somewhere():
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in [PROJECT / "README.md", *PROJECT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            file = page.parent / name if name else page
            if not file.exists() or (anchor and anchor not in anchors(file)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
