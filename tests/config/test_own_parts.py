"""Users' own losses and heads, several alignments at once, and our parts as plain torch."""

import functools
import shutil
import sys

import pytest
import torch
import yaml
from synthetic import TINY, differing, flags, read_rows

import tcpl_plugin
from tcpl_plugin import TcplError, load, nn, register_head, register_loss
from tcpl_plugin.config import recipes
from tcpl_plugin.labelers.proposal import LABELERS
from tcpl_plugin.nn.registry import HEADS, LOSSES
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.utils import options


class GapOptions(tcpl_plugin.Options):
    trade_off: float = 1
    power: float = 2
    """Of the distance."""


class Gap(tcpl_plugin.Loss):
    options_type = GapOptions

    def forward(self, source, target):
        return (source.features.mean(0) - target.features.mean(0)).abs().pow(self.options.power).sum()


class Plain(tcpl_plugin.Head):
    def __init__(self, in_features, num_classes, options=None):
        super().__init__(in_features, num_classes, options)
        self.layer = torch.nn.Linear(in_features, num_classes)

    def forward(self, encoded):
        pooled = nn.Features.of(encoded).pooled
        return nn.HeadOutput(self.layer(pooled), pooled)


def forget():
    for parts in (HEADS, LOSSES, LABELERS):
        parts._parts = {name: part for name, part in parts._parts.items() if name in parts.built_in}


@pytest.fixture(autouse=True)
def registered():
    register_loss("gap", Gap)
    register_head("plain", Plain)
    yield
    forget()


def test_a_loss_gets_flags_and_its_run_opens_without_it(tcpl, refused, capsys, source, target, tmp_path):
    with pytest.raises(SystemExit):
        tcpl_plugin.main(["train", "--help"])
    assert "--gap.power VALUE Of the distance. [2]" in " ".join(capsys.readouterr().out.split())
    for power in (1, 2):
        run, ours = tmp_path / str(power), ["--alignment", "gap", "mcc", "--gap.power", power]
        assert tcpl("train", "--source", source, "--target", target, "--out", run, *flags(TINY), *ours).status == 0
    assert differing(tmp_path / "1", run)
    assert {"gap", "mcc"} <= RunFolder(run).read_log()[-1]["losses"].keys()
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert (stored["gap"]["power"], "plain" in stored) == (2, False)

    forget()
    for command in (
        ["predict", run, target, "--out", tmp_path / "answers.csv"],
        ["explain", run, target / "mug" / "2-0.png", "--out", tmp_path / "why"],
        ["audit", run, target, "--sample", 2, "--second-backbone", "none"],
        ["select", run, "--fraction", 0.5, "--out", tmp_path / "chosen.csv"],
        ["rank", run, tmp_path / "1"],
        ["prune", run, "--images", source / "mug" / "2-0.png", "--out", tmp_path / "pruned"],
    ):
        assert tcpl(*command).status == 0, command
    assert "must be registered first" in refused("train", "--out", run, "--resume")


def test_a_head_trains_and_is_needed_to_open_its_run(train, target):
    run = train(head="plain", alignment="gap", steps=30, **{"optimizer.lr": 5e-3})
    assert load(run).evaluate(target)["accuracy"] >= 90
    forget()
    with pytest.raises(TcplError, match="'plain', which is not registered here"):
        load(run)


def test_a_labeler_teaches_the_head_and_its_run_opens_without_it(train, target, tcpl, tmp_path):
    def all_mugs(source_features, source_labels, target_features):
        return [2] * len(target_features)

    tcpl_plugin.register_labeler("all-mugs", all_mugs)
    run = train(labeler="all-mugs", head="linear", steps=60, freeze_backbone=True, **{"committee.weight": 100})
    forget()
    assert {item.label for item in load(run).predict(target)} == {"mug"}
    assert tcpl("suggest", run, "--count", 1, "--out", tmp_path / "one.csv").status == 0
    for name in ("auto", "spl", "My labeler"):
        with pytest.raises(TcplError, match=f"'{name}'"):
            tcpl_plugin.register_labeler(name, all_mugs)


@pytest.mark.parametrize(
    "name", ["dann", "gap", "plain", "linear", "seed", "committee", "idc", "none", "out", "copy", "keys", "My-Loss", ""]
)
def test_a_name_that_is_taken_or_unfit_is_refused(name):
    before = dict(LOSSES)
    with pytest.raises(TcplError, match=f"'{name}'"):
        register_loss(name, type("Other", (Gap,), {}))
    assert dict(LOSSES) == before


def test_a_class_may_be_defined_again_but_must_be_of_the_right_kind():
    register_loss("gap", again := type("Gap", (Gap,), {}))
    assert LOSSES["gap"] is again
    with pytest.raises(TcplError, match=r"a subclass of tcpl_plugin\.Head"):
        register_head("other", Gap)

    class Unset(tcpl_plugin.Options):
        power: float

    with pytest.raises(TcplError, match="give each field a default"):
        register_loss("other", type("Other", (Gap,), {"options_type": Unset}))


def test_a_loss_cannot_hide_behind_one_of_the_heads(train):
    register_loss("diversity", Gap)
    with pytest.raises(TcplError, match="are called 'diversity'"):
        train(head="prototype", alignment=["diversity", "mcc"])


def test_an_installed_package_adds_its_parts_and_a_broken_one_only_warns(tmp_path, monkeypatch, caplog):
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info" / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (tmp_path / "theirs-1.dist-info" / "entry_points.txt").write_text("[tcpl_plugin]\na = nowhere\nb = theirs\n")
    (tmp_path / "theirs.py").write_text("import tcpl_plugin as t\nt.register_loss('theirs', t.nn.Mcc)\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(options, "_import_installed", functools.cache(options._import_installed.__wrapped__))
    assert recipes.resolve("tcpl", {"alignment": "theirs", "theirs.temperature": 4}).theirs.temperature == 4
    assert caplog.text.count("The parts in nowhere are left out") == 1
    del sys.modules["theirs"]


def test_two_alignments_train_compare_and_are_stored(tcpl, train, source, target, tmp_path):
    data, both = ["--source", source, "--target", target, *flags(TINY)], ["--alignment", "cdan", "mcc"]
    assert tcpl("train", *data, *both, "--out", tmp_path / "both").status == 0
    assert {"cdan", "mcc"} <= RunFolder(tmp_path / "both").read_log()[-1]["losses"].keys()
    assert differing(tmp_path / "both", train(alignment="cdan"))

    recipe = shutil.copy(tmp_path / "both" / "config.yaml", tmp_path / "recipe.yaml")
    assert tcpl("train", "--recipe", recipe, "--out", tmp_path / "again").status == 0
    assert differing(tmp_path / "both", tmp_path / "again") == []

    assert tcpl("compare", *data, *both, "--methods", "source-only+gap", "--out", tmp_path / "all").status == 0
    rows = read_rows(tmp_path / "all" / "results.csv")
    assert [row["method"] for row in rows] == ["source-only+gap", "nearest-examples+cdan+mcc"]
    assert differing(tmp_path / "both", tmp_path / "all" / "nearest-examples+cdan+mcc" / "day-to-dusk" / "0") == []


@pytest.mark.parametrize("loss", [nn.Dann, nn.Cdan, nn.Mdd, nn.Mcc, nn.Tsallis])
@pytest.mark.parametrize("head", [nn.LinearHead, nn.ExampleHead, nn.PrototypeHead, nn.MemoryHead])
def test_heads_and_losses_are_plain_torch(head, loss):
    width = {"channels" if head is nn.PrototypeHead else "width": 6}
    model, maps = head(8, 3, head.options_type(**width)), torch.randn(2, 4, 8, 3, 3, requires_grad=True)
    term = loss(model.features_dim, 3)
    for _ in range(2):  # a reversal passes nothing back at its first step
        term(model(maps[0]), model(maps[1])).backward()
    assert maps.grad[1].any()
