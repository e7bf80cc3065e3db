"""Recipes, flags, and the one message that a mistake gets before any training."""

import subprocess
import sys

import pytest
from synthetic import TINY, flags, read_json, write_domain

from tcpl_plugin import load
from tcpl_plugin.cli import COMMANDS
from tcpl_plugin.config import recipes
from tcpl_plugin.config.settings import setting_fields
from tcpl_plugin.data.domains import read_domain
from tcpl_plugin.runs import settings
from tcpl_plugin.runs.request import resolve_request


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (["--target", "nowhere"], "nowhere does not exist"),
        (["--target", "empty"], "empty holds no images"),
        (["--recipe", "tpcl"], "Did you mean 'tcpl'?"),
        (["--stpes", "3"], "does not take --stpes"),
        (["--steps", "0"], "steps is '0', but should be greater than or equal to 1"),
        (["--head", "protoype"], "'prototype'"),
        (["--labeler", "sql"], "'spl'"),
        (["--optimizer.lr", "nan"], "optimizer.lr is 'nan'"),
        (["--backbone", "resnet1"], "timm has no backbone named 'resnet1'. Did you mean"),
        (["--backbone", "resnet18", "--weights", "gone.pth"], "gone.pth does not exist"),
        (["--device", "cuda:99"], "'cuda:99' is not available"),
        (["--dataset", "officehome"], "Did you mean 'office-home'?"),
    ],
)
def test_a_mistake_on_the_command_line(refused, source, target, tmp_path, monkeypatch, mistake, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    assert message in refused("train", "--source", source, "--target", target, "--out", "run", *flags(TINY), *mistake)
    assert not (tmp_path / "run" / "log.jsonl").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer: {learning_rate: 1}", "'optimizer.learning_rate'. Did you mean"),
        ("steps: 1\nsteps: 2", "'steps' is given twice"),
        ("steps: [", "not valid YAML"),
        ("- steps", "must hold `key: value` lines"),
        ("steps: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("seed: &a 1\nsteps: *a", "aliases are not read"),
        ("format: 99", "Upgrade tcpl-plugin"),
        ("#" * 70_000, "larger than 64 KiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_in_a_recipe(refused, source, target, tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    assert message in refused("check", "--source", source, "--target", target, "--recipe", tmp_path / "mine.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_a_file_which_overrides_the_frozen_schedule_and_its_base(tmp_path, encoding):
    text = "extends: dann\r\nfreeze-backbone: yes\r\noptimizer:\r\n  lr: 1e-4\r\nseed: 3\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    config = settings.resolve(tmp_path / "mine.yaml", {"seed": "4"})
    assert (config.alignment, config.steps, config.optimizer.lr, config.seed) == ("dann", 600, 1e-4, 4)


def test_a_setting_of_one_head_chooses_it_unless_a_recipe_or_a_flag_names_another(caplog):
    def head(recipe=None, **others):
        return resolve_request(recipe, {"prototype.per_class": 5} | others)[0].head

    assert (head(), caplog.text) == ("prototype", "")
    assert (head("idc"), head(head="linear")) == ("memory", "linear")
    assert caplog.text.count("the settings of prototype are unused") == 2


def test_help_shows_the_default_recipes_values(tcpl, capsys):
    with pytest.raises(SystemExit):
        tcpl("train", "--help")
    text, config = " ".join(capsys.readouterr().out.split()), recipes.resolve(recipes.DEFAULT_RECIPE)
    assert f"before the schedule. [{config.optimizer.lr}]" in text
    assert f"that it started with. [{str(config.freeze_batch_norm).lower()}]" in text


def test_epochs_become_steps_unless_a_stronger_setting_gives_steps():
    config = recipes.resolve("source-only", {"epochs": 2.5, "batch_size": 10})
    assert (config.with_steps(101, 7).steps, config.with_steps(101, 7, processes=2).steps) == (26, 13)
    assert recipes.resolve("source-only", {"epochs": 2.5}, {"steps": 9}).with_steps(101, 7).steps == 9


def test_frozen_recipes_share_one_schedule():
    configs = [recipes.resolve(name, {"freeze_backbone": True}) for name in recipes.recipe_names()]
    assert len({(c.steps, c.batch_size, c.optimizer.name, c.optimizer.lr, c.optimizer.schedule) for c in configs}) == 1


def test_a_runs_config_is_a_recipe_for_the_same_run(trained):
    config = settings.resolve(trained("memory") / "config.yaml", {})
    assert config == recipes.resolve("tcpl", config.model_dump())
    assert (config.head, config.steps) == ("memory", 60)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(tcpl, capsys, command):
    with pytest.raises(SystemExit, match="0"):
        tcpl(command, "--help")
    text = capsys.readouterr().out
    assert f"tcpl {command}" in text
    keys = [key for key, _ in setting_fields() if not key.startswith("trained_by.")]  # a record, and no setting
    assert command != "train" or all(f"--{key.replace('_', '-')} " in text for key in keys)


def test_help_and_check_wait_for_no_heavy_library_but_torch(source, target):
    program = (
        "import contextlib, sys, tcpl_plugin.cli as cli\n"
        "assert cli.main(['check', '--source', sys.argv[1], '--target', sys.argv[2]]) == 0\n"
        "with contextlib.suppress(SystemExit): cli.main(['train', '--help'])\n"
        "heavy = {'timm', 'torchvision', 'sklearn', 'scipy', 'matplotlib', 'torch._dynamo', 'transformers'}\n"
        "sys.exit(' '.join(heavy & sys.modules.keys()) or 0)"
    )
    ended = subprocess.run([sys.executable, "-c", program, source, target], capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_importing_the_package_patches_nothing():
    program = (
        "import tcpl_plugin, numpy, sys, torch.utils.data.dataset as d\n"
        "[getattr(tcpl_plugin, name) for name in tcpl_plugin.__all__]\n"
        "assert 'T_co' not in vars(d) and 'float' not in vars(numpy) and 'tllib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


LAYOUTS = {
    "office31": (31, {"A": "amazon", "W": "webcam"}, [""], "resnet50.tv_in1k"),
    "office-home": (65, {"Ar": "Art", "Pr": "Product", "Rw": "Real_World"}, [""], "resnet50.tv_in1k"),
    "visda": (12, {"Synthetic": "train", "Real": "validation"}, [""], "resnet101.tv_in1k"),
    "domainnet": (345, {"c": "clipart", "p": "painting"}, ["_train", "_test"], "resnet101.tv_in1k"),
}


@pytest.mark.parametrize("dataset", LAYOUTS)
def test_public_datasets_are_read_in_tllibs_layout_by_its_letters(tcpl, tmp_path, dataset):
    count, domains, splits, backbone = LAYOUTS[dataset]
    classes = [f"class{number}" for number in range(count)]
    (tmp_path / "image_list").mkdir()
    for seed, name in enumerate(domains.values()):
        write_domain(tmp_path / name, seed=seed, classes=classes, counts=len(splits), size=(8, 8))
        for part, split in enumerate(splits):
            lines = [f"{name}/{label}/{number}-{part}.png {number}\n" for number, label in enumerate(classes)]
            (tmp_path / "image_list" / f"{name}{split}.txt").write_text("".join(lines))
    assert {recipes.resolve(name, {"dataset": dataset}).backbone for name in ("dann", "tcpl")} == {backbone}

    *sources, target = domains
    data = ["--dataset", dataset, "--data-root", tmp_path, "--source", *sources, "--target", target]
    assert tcpl("train", *data, "--out", tmp_path / "run", *flags(TINY)).status == 0
    config = settings.resolve(tmp_path / "run" / "config.yaml", {})
    assert len(load(tmp_path / "run").classes) == count
    assert len(read_domain(config.source)) == count * len(sources)
    assert ("test_accuracy" in read_json(tmp_path / "run" / "metrics.json")) == (dataset == "domainnet")


def test_a_datasets_settings_depend_on_the_recipe():
    idc, mcc = (recipes.resolve(name, {"dataset": "visda"}) for name in ("idc", "mcc"))
    assert (idc.memory.slots, idc.memory.neighbours, idc.steps) == (8192, 64, 5000)
    assert (mcc.mcc.temperature, mcc.optimizer.lr, mcc.steps) == (3, 0.002, 30000)


def test_the_launchers_help_gives_its_own_defaults(tcpl, capsys):
    with pytest.raises(SystemExit):
        tcpl("tllib", "--help")
    text = " ".join(capsys.readouterr().out.split())
    assert "[prototype]" not in text
    assert "gives the target. [false]" in text


@pytest.mark.parametrize(("backbone", "is_trained"), [("small-cnn", False), ("lenet", False), ("resnet18", True)])
def test_a_backbone_without_published_weights_is_not_taken_for_pretrained(backbone, is_trained):
    config = recipes.resolve(recipes.DEFAULT_RECIPE, {"backbone": backbone})
    assert config.starts_trained == is_trained
