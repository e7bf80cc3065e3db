"""tllib's own scripts, unmodified, under `tcpl tllib`."""

import csv
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from loops import register_own_parts
from plain_loop import digits, small_backbone
from processes import kill_at, offline, run_apart
from synthetic import CLASSES, differing, flags, read_json, write_domain

from tcpl_plugin import (
    ConsistencyPseudoLabeler,
    Loss,
    MemoryBankClassifier,
    PrototypeClassifier,
    TcplError,
    load,
    register,
    register_loss,
)
from tcpl_plugin.evaluation.verdict import in_words
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.settings import stored
from tcpl_plugin.tllib.attachment import Attachment
from tcpl_plugin.tllib.launcher import EXAMPLES
from tcpl_plugin.tllib.scripts import launcher_settings, own_alignments

pytestmark = pytest.mark.tllib
SMALL = ["--scratch", "--train-resizing", "res.", "--val-resizing", "res.", "--resize-size", 32, "-b", 6, "-j", 0]
SHORT = ["--epochs", 2, "-i", 4, "--seed", 0, "-p", 1]
PSEUDO_LABELS = ["--pseudo-labels", "on", "--committee.refreshes", 1]
COMMITTEE = ["--labeler", "committee", "--committee.refreshes", 1, "--committee.threshold", 0.3]
if "TLLIB_CHECKOUT" in os.environ:  # so that each script need not import these again
    multiprocessing.set_forkserver_preload(
        [
            "tcpl_plugin.runs.train",
            "tcpl_plugin.cli.tllib",
            "torch._dynamo",
            "sklearn.manifold",
            "matplotlib.pyplot",
            "numba",
        ]
    )


@pytest.fixture(autouse=True)
def checkout_is_untouched(checkout):
    def listing():
        return {file: file.stat().st_mtime_ns for file in checkout.rglob("*") if ".git" not in file.parts}

    before = listing()
    yield
    assert listing() == before


@pytest.fixture
def script(checkout, source, target, tmp_path):
    """Run a script that must succeed, with logs in tmp_path/`log`, and return what it printed."""

    def run(name, ours=(), its=(), log="log", prepare=None, status=0):
        data = [source.parent, "-d", "Folders", "-s", source.name, "-t", target.name, "-a", "test_resnet.r160_in1k"]
        command = ["tllib", *ours, "--", checkout / EXAMPLES / name, *data, *SMALL, *SHORT, "--log", log, *its]
        ended, printed = run_apart(*command, output=tmp_path / "out", prepare=partial(offline, prepare))
        assert ended == status, printed
        return printed

    return run


def checkpoint(log, name="latest"):
    return torch.load(log / "checkpoints" / f"{name}.pth", weights_only=True)


def quick_analysis():
    """Three thousand steps of t-SNE say nothing about us."""
    from sklearn.manifold import TSNE

    TSNE.fit_transform = lambda self, features: features[:, :2]


@pytest.mark.parametrize(
    ("name", "head", "pseudo_labels"),
    [
        ("dann.py", "prototype", PSEUDO_LABELS),
        ("dann.py", "examples", PSEUDO_LABELS),
        ("cdan.py", "prototype", COMMITTEE),
        ("cdan.py", "memory", []),
        ("mdd.py", "examples", []),
        ("mdd.py", "memory", COMMITTEE),
    ],
)
def test_every_phase(script, target, tmp_path, name, head, pseudo_labels):
    ours, log = ["--head", head, "--report", "off", *pseudo_labels], tmp_path / "log"
    printed = script(name, ours, ["--bottleneck-dim", 16])
    if head == "prototype":
        assert (checkpoint(log)["head.origin_images"] >= 0).sum(1).tolist() == [3, 3, 3]
    elif head == "examples":
        assert (checkpoint(log, "best")["head.images"] >= 0).sum(1).min() >= 3
    else:
        assert (checkpoint(log, "best")["head.bank.images"] >= 0).sum(1).tolist() == [8, 8, 8]
    assert in_words(read_json(log / "metrics.json")) in printed
    last = RunFolder(log).read_log()[-1]
    assert (last["losses"].get("pseudo_label", 0) > 0) == ("accepted_by_class" in last) == bool(pseudo_labels)
    *_, latest, best = map(float, re.findall(r"\* Acc@1 (\S+)", printed))
    assert load(log).evaluate(target)["accuracy"] == pytest.approx(latest, abs=1e-2)

    assert f"* Acc@1 {best:.3f}" in script(name, ours, ["--bottleneck-dim", 16, "--phase", "test"])
    assert "A-distance" in script(name, ours, ["--bottleneck-dim", 16, "--phase", "analysis"], prepare=quick_analysis)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        *((name, "prototype") for name in ("erm.py", "dan.py")),
        *((name, "examples") for name in ("mcc.py", "afn.py", "bsp.py")),
        *((name, "memory") for name in ("erm.py", "jan.py")),
    ],
)
def test_the_other_scripts_train(script, target, tmp_path, name, head):
    ours = ["--head", head, "--report", "off", *PSEUDO_LABELS * (head == "prototype")]
    script(name, ours, ["--pretrain-epochs", 1] if name == "bsp.py" else [])
    assert load(tmp_path / "log").explain(target / "mug")[0].evidence
    metrics = read_json(tmp_path / "log" / "metrics.json")
    assert (metrics["steps"], metrics["adapted"]) == (8, (name, head) != ("erm.py", "memory"))


def test_our_losses_change_the_weights_even_with_no_trade_off(script, tmp_path):
    variants = {
        "all": [],
        "discrimination": ["--prototype.discrimination-weight", 1],
        "no labels": ["--committee.weight", 0],
    }
    for log, change in variants.items():
        script("dann.py", ["--head", "prototype", "--report", "off", *PSEUDO_LABELS, *change], ["--trade-off", 0], log)
    for log in list(variants)[1:]:
        assert "backbone.network.conv1.0.weight" in differing(checkpoint(tmp_path / "all"), checkpoint(tmp_path / log))


@pytest.mark.parametrize("head", ["examples", "memory"])
def test_the_targets_labels_never_reach_us(script, target, tmp_path, head):
    for name, other in zip(CLASSES, CLASSES[1:] + CLASSES[:1], strict=True):
        shutil.copytree(target / name, tmp_path / "lying" / other)
    for log, its in {"honest": [], "lied to": ["-t", tmp_path / "lying"]}.items():
        script("cdan.py", ["--head", head, "--report", "off", *PSEUDO_LABELS], its, log)
    assert differing(checkpoint(tmp_path / "honest"), checkpoint(tmp_path / "lied to")) == []


@pytest.mark.parametrize("arch", ["resnet18", "test_vit.r160_in1k", "swin_tiny_patch4_window7_224"])
def test_the_log_folder_is_a_run(script, tcpl, target, tmp_path, arch):
    script("dann.py", ["--head", "memory"], ["-a", arch, "--epochs", 1, "-i", 2])
    log = tmp_path / "log"
    assert tcpl("explain", log, target, "--out", tmp_path / "why").status == 0
    assert tcpl("select", log, "--fraction", 0.5, "--out", tmp_path / "chosen.txt").status == 0
    assert (log / "report" / "index.html").is_file()
    if arch == "resnet18":
        assert tcpl("export", log, "--out", tmp_path / "model.onnx").status == 0


def office31(source, target, root):
    """tllib's own dataset class, with every folder that it would otherwise download."""
    (root / "image_list").mkdir(parents=True)
    for name, domain in {"amazon": source, "webcam": target, "dslr": target}.items():
        files = sorted(shutil.copytree(domain, root / name).glob("*/*"))
        lines = [f"{file.relative_to(root)} {CLASSES.index(file.parent.name)}\n" for file in files]
        (root / "image_list" / f"{name}.txt").write_text("".join(lines))
    return [root, "-d", "Office31", "-s", "A", "-t", "W", "-a", "resnet18", *SMALL, *SHORT]


def python(program, *arguments, folder):
    command = [sys.executable, "-B", "-c", program, *map(str, arguments)]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert "Traceback" not in ended.stderr.partition("Exception ignored")[0], ended.stderr
    return ended


def test_with_no_options_the_numbers_are_those_of_the_script_with_only_its_imports_mended(
    checkout, source, target, tmp_path
):
    name, arguments = checkout / EXAMPLES / "dann.py", office31(source, target, tmp_path / "data")
    mended = f"""
import runpy, sys, typing, numpy, torch.utils.data.dataset, torchvision.models.resnet
torch.utils.data.dataset.T_co, numpy.float, torchvision.models.resnet.model_urls = typing.TypeVar("T"), float, {{}}
sys.path[:0] = {str(checkout)!r}, {str(name.parent)!r}
runpy.run_path({str(name)!r}, run_name="__main__")"""
    theirs = python(mended, *arguments, "--lr", 1e-3, "--log", "theirs", folder=tmp_path).stdout
    status, ours = run_apart("tllib", "--", name, *arguments, "--lr", 1e-3, "--log", "ours", output=tmp_path / "out")
    losses = [re.findall(r"Epoch.*(Loss.*)", printed) for printed in (ours, theirs)]
    assert (status, len(losses[0])) == (0, 8)
    assert losses[0] == losses[1]
    assert differing(checkpoint(tmp_path / "ours"), checkpoint(tmp_path / "theirs")) == []


def test_spawned_loader_workers(checkout, source, target, tmp_path):
    program = "import multiprocessing as m, sys, tcpl_plugin.cli as c; m.set_start_method('spawn'); sys.exit(c.main())"
    its = [*office31(source, target, tmp_path / "data"), "-j", 1, "--epochs", 1, "-i", 2]
    ours = ["tllib", "--head", "memory", "--report", "off", "--", checkout / EXAMPLES / "dann.py"]
    assert python(program, *ours, *its, folder=tmp_path).returncode == 0
    assert read_json(tmp_path / "dann" / "metrics.json")["steps"] == 2


def test_the_few_lines_in_the_docs(checkout, source, target, tmp_path):
    """Each run of added lines goes before the line of the script that follows it, or in place of a removed one."""
    diff = re.search(r"```diff\n(.*?)```", (Path(__file__).parents[2] / "docs" / "tllib.md").read_text(), re.DOTALL)[1]
    text, added = (checkout / EXAMPLES / "dann.py").read_text(), ""
    for mark, line in ((line[0], line[1:]) for line in diff.splitlines(keepends=True) if not line.startswith("@@")):
        if mark == "+":
            added += line
        else:
            assert text.count(line) == 1
            text, added = text.replace(line, added + line * (mark == " ")), ""
    assert not added
    (tmp_path / "mine.py").write_text(text)
    folders = [str(checkout), str(checkout / EXAMPLES)]
    program = f"import runpy, sys; sys.path += {folders}; runpy.run_path('mine.py', run_name='__main__')"
    assert python(program, *office31(source, target, tmp_path / "data"), folder=tmp_path).returncode == 0
    assert (checkpoint(tmp_path / "dann")["head.images"][:3] >= 0).any(1).all()


def test_no_labels_a_domain_smaller_than_a_batch_and_so_no_accuracy(script, target, tmp_path):
    printed = script("dann.py", its=["-t", target / "mug", "-b", 12])
    assert "best_acc1 = 0.0" in printed
    assert printed.count("have no label of the source's") == 1


def test_mixed_precision_changes_the_numbers_and_not_the_keys(script, tmp_path):
    for log, ours in {"plain": [], "mixed": ["--precision", "bf16", "--fast", "off"]}.items():
        script("dann.py", ours, log=log)
    plain, mixed = checkpoint(tmp_path / "plain"), checkpoint(tmp_path / "mixed")
    assert differing(plain, mixed)
    torch.testing.assert_close(plain["head.weight"], mixed["head.weight"], atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("name", "reason"),
    {
        "image_classification/mcd.py": "does not train one of tllib's plain",
        "image_classification/cc_loss.py": "its own views",
        "image_classification/adda.py": "does not train one of tllib's plain",
        "openset_domain_adaptation/osbp.py": "does not train one of tllib's plain",
        "../domain_generalization/image_classification/erm.py": "does not read a source and a target",
    }.items(),
)
def test_a_script_that_cannot_be_hooked_is_refused_with_its_reason(script, name, reason):
    assert reason in script(f"../{name}", ["--head", "prototype"], status=1)


@pytest.fixture(scope="module")
def small_office31(tmp_path_factory):
    """The arguments for two images of each of 31 classes, and a backbone that needs no download."""
    root = tmp_path_factory.mktemp("office31")
    (root / "image_list").mkdir()
    for seed, name in enumerate(["amazon", "webcam", "dslr"]):
        files = write_domain(root / name, seed=seed, classes=[f"{n:02}" for n in range(31)], counts=2).glob("*/*")
        lines = [f"{file.relative_to(root)} {int(file.parent.name)}\n" for file in sorted(files)]
        (root / "image_list" / f"{name}.txt").write_text("".join(lines))
    torch.save(timm.create_model("test_resnet").state_dict(), root / "weights.pth")
    its = [root, "-s", "A", "-t", "W", "-a", "test_resnet.r160_in1k", "-b", 4, "-j", 0, "--epochs", 1, "-i", 3]
    return ["--weights", root / "weights.pth"], [*its, "--seed", 0, "--log", "log"]


@pytest.mark.parametrize(
    ("name", "head", "more"),
    [
        ("partial_domain_adaptation/dann.py", "memory", ["--bottleneck-dim", 16]),
        ("partial_domain_adaptation/pada.py", "prototype", ["--class-weight-update-steps", 1]),
        ("partial_domain_adaptation/iwan.py", "memory", []),
        ("partial_domain_adaptation/dann.py", None, []),
        ("openset_domain_adaptation/dann.py", "prototype", []),
    ],
)
def test_partial_and_open_set_scripts(checkout, small_office31, tmp_path, name, head, more):
    (weights, its), log, is_open = small_office31, tmp_path / "log", "openset" in name
    ours = ["--head", head, "--report", "off", *PSEUDO_LABELS] if head else []
    command = ["tllib", *weights, *ours, "--", checkout / EXAMPLES.parent / name, *its, *more]
    status, printed = run_apart(*command, output=tmp_path / "out", prepare=offline)
    assert (status, (log / "model.safetensors").exists()) == (0, bool(head)), printed
    if head:
        metrics, run = read_json(log / "metrics.json"), load(log)
        assert (len(run.classes), metrics["target_images"]) == ((20, 62) if is_open else (31, 20))
        assert ("(unknown)" in metrics["class_shares"]) == ("latest_h_score" in printed) == is_open
        assert run.model.head.features_dim == (16 if "--bottleneck-dim" in more else 256)


def test_unknown_reaches_the_run_and_needs_a_head(script, refused, checkout, tmp_path):
    write_domain(tmp_path / "wider", seed=3, classes=[*CLASSES, "stapler"], counts=4)
    ours = ["--head", "memory", "--report", "off", "--image-cache-gib", 0]
    assert "latest_h_score" in script("dann.py", [*ours, "--unknown", "on"], ["-t", tmp_path / "wider"])
    assert "(unknown)" in load(tmp_path / "log").predict(tmp_path / "wider")[0].probabilities
    assert "no effect without --head" in refused("tllib", "--unknown", "on", "--", checkout / EXAMPLES / "dann.py")


def test_a_recipe_gives_its_method_and_leaves_the_rest_to_the_script(script, tmp_path):
    script("dann.py", ["--recipe", "idc", "--memory.slots", 6, "--report", "off"], ["--bottleneck-dim", 16])
    config = stored(tmp_path / "log" / "config.yaml")
    assert (config.head, config.memory.slots, config.memory.neighbours, config.memory.width) == ("memory", 6, 4, 16)
    assert (config.steps, config.pseudo_labels, config.alignments) == (8, False, ["dann"])


def test_what_is_taken_from_a_recipe(checkout, tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: tcpl\nsteps: 5\nalignment: mcc\nprototype: {per_class: 2}")
    taken = launcher_settings({"class_shares": "even"}, str(tmp_path / "mine.yaml"), ["dann"])
    assert taken == {
        "head": "prototype",
        "prototype.per_class": 2,
        "alignment": ["mcc"],
        "pseudo_labels": True,
        "class_shares": "even",
    }
    for name in ("dann", "cdan", "mdd"):
        taken = launcher_settings({}, f"{name}-prototype", own_alignments(checkout / EXAMPLES / f"{name}.py"))
        assert taken == {"head": "prototype", "pseudo_labels": True, "alignment": "none"}
    with pytest.raises(TcplError, match="without the source"):
        launcher_settings({}, "shot", [])


class Watcher(Loss):
    """Keeps each step's indices. Beside it, the backbone's inputs are kept."""

    def loss(self, step):
        torch.save(step.target_images, "indices.pt")
        return step.target.logits.sum() * 0


def watch_the_target():
    def keep_inputs(self, inputs):
        torch.save(inputs, "inputs.pt")
        return step(self, inputs)

    step, Attachment.step = Attachment.step, keep_inputs
    register_loss("watcher", Watcher)


def test_a_loss_is_told_which_target_images_the_script_drew(script, tmp_path):
    script("dann.py", ["--alignment", "watcher", "--report", "off"], ["--no-hflip"], prepare=watch_the_target)
    files = [line.split(",")[0] for line in (tmp_path / "log" / "tcpl-target.csv").read_text().splitlines()[1:]]
    preprocessing = load(tmp_path / "log").transform
    named = torch.stack([preprocessing(files[index]) for index in torch.load(tmp_path / "indices.pt")])
    torch.testing.assert_close(named, torch.load(tmp_path / "inputs.pt")[6:])


def failing_downloads():
    def fail(*arguments, **options):
        raise OSError("the link is dead")

    torchvision.datasets.utils.download_and_extract_archive = fail
    offline()


def compared(checkout, source, targets, folder, method):
    scripts = checkout / EXAMPLES
    methods = ["--methods", f"{scripts / 'dann.py'}+{method}", scripts / "erm.py", "--script-args=-j 0"]
    settings = {"backbone": "test_resnet.r160_in1k", "pretrained": False, "image_size": 32, "steps": 4, "batch_size": 6}
    command = ["compare", "--source", source, "--target", *targets, "--out", folder, *methods, *flags(settings)]
    status, printed = run_apart(*command, output=folder.parent / "out", prepare=partial(offline, register_own_parts))
    assert status == 0, printed
    return list(csv.DictReader((folder / "results.csv").read_text(encoding="utf-8-sig").splitlines()))


def test_scripts_can_be_rows_of_a_comparison(checkout, source, target, tmp_path):
    ours, _ = compared(checkout, source, [target], tmp_path / "table", "memory")
    scores = load(tmp_path / "table" / "dann.py+memory" / "day-to-dusk" / "0").evaluate(target)
    assert [float(ours[key]) for key in ("accuracy", "class_accuracy")] == pytest.approx(
        [scores["accuracy"], scores["class_accuracy"]], abs=0.1
    )


def test_such_a_row_takes_a_users_parts_and_several_targets(checkout, source, target, tmp_path):
    targets = [target, write_domain(tmp_path / "night", seed=7, counts=2)]
    rows = compared(checkout, source, targets, tmp_path / "table", "plain+labeler=all-last")
    assert all(0 <= float(row["accuracy"]) <= 100 for row in rows)
    (metrics,) = map(read_json, (tmp_path / "table").glob("*/*/0/metrics.json"))
    assert (metrics["labeler"], metrics["target_images"]) == ("all-last", 30)


def test_a_benchmark_is_read_from_its_folders_where_it_has_no_lists(checkout, tmp_path):
    def dann(*more):
        its = [root, "-d", "Office31", "-s", "A", "-t", "W", "-a", "test_resnet.r160_in1k", *SMALL, *SHORT, *more]
        command = ["tllib", "--head", "linear", "--report", "off", "--", checkout / EXAMPLES / "dann.py", *its]
        return run_apart(*command, output=tmp_path / "out", prepare=failing_downloads)

    root = tmp_path / "office31"
    write_domain(root / "amazon" / "images", seed=0, classes=["bike", "mug"], counts=4)
    status, printed = dann()
    assert status == 1
    assert "get the images from the dataset's makers" in printed

    write_domain(root / "webcam", seed=1, classes=["mug"], counts=4)
    before = sorted(root.rglob("*"))
    assert dann()[0] == 0
    assert sorted(root.rglob("*")) == before
    labels = [line.rpartition(",")[2] for line in (tmp_path / "dann" / "tcpl-source.csv").read_text().split()[1:]]
    assert labels == ["bike"] * 4 + ["mug"] * 4

    (root / "webcam" / "mug").rename(root / "webcam" / "cup")
    assert dann("--log", "other")[1].endswith("give `-d Folders`:\n  cup\n")
    assert "The domains of Office31 are A, D, W" in dann("-s", "amazon", "--log", "other")[1]


def test_class_folders_with_subfolders_name_the_classes_and_a_baseline_keeps_off_the_run(script, source, tmp_path):
    for name, room in zip(CLASSES, ["hall", "garden", "kitchen"], strict=True):
        shutil.copytree(source / name, tmp_path / "nested" / name / room)
    for _ in range(2):
        script("dann.py", ["--head", "memory", "--report", "off", "--overwrite"], ["-s", tmp_path / "nested"])
    assert load(tmp_path / "log").classes == CLASSES
    assert "Give the baseline another --log" in script("dann.py", status=1)


def test_two_sources_share_their_classes_and_advice_names_the_scripts_flags(script, target, tmp_path):
    write_domain(tmp_path / "fewer", seed=5, classes=CLASSES[:2], counts=2)
    (tmp_path / "b.csv").write_text("file,a,b\n" + "".join(f"{f},x,{f.parent.name}\n" for f in target.glob("*/*")))
    (tmp_path / "log").mkdir()
    (tmp_path / "log" / "notes.txt").write_text("mine")
    ours = [
        "--head",
        "memory",
        "--report",
        "off",
        "--label-column",
        "b",
        *PSEUDO_LABELS,
        "--committee.threshold",
        0.9999,
    ]
    printed = script("dann.py", ours, ["-s", tmp_path / "fewer", tmp_path / "b.csv", "--epochs", 1])
    assert load(tmp_path / "log").classes == CLASSES
    assert "Try more --epochs" in printed
    assert (tmp_path / "log" / "notes.txt").read_text() == "mine"


def test_the_digit_network_gives_a_run(script, target, tmp_path):
    printed = script("dann.py", ["--head", "memory", "--report", "off"], ["-a", "dtn", "--no-pool", "--epochs", 1])
    latest = float(re.findall(r"\* Acc@1 (\S+)", printed)[0])
    assert load(tmp_path / "log").evaluate(target)["accuracy"] == pytest.approx(latest, abs=1e-2)
    assert load(tmp_path / "log").explain(target / "mug")[0].evidence


def test_digits_give_a_run_and_the_last_accuracy_on_their_test_split(checkout, source, target, tmp_path):
    for name, domain in {"usps": source, "mnist": target}.items():
        (root := tmp_path / "data" / name.upper() / "image_list").mkdir(parents=True)
        files = sorted(shutil.copytree(domain, root.parent / f"{name}_train_image").glob("*/*"))
        for split, listed in {"train": files, "test": files[:5]}.items():
            (root / f"{name}_{split}.txt").write_text("".join(f"{f} {CLASSES.index(f.parent.name)}\n" for f in listed))
    its = [tmp_path / "data", "-d", "Digits", "-s", "USPS", "-t", "MNIST", *SMALL, *SHORT, "-a", "lenet", "--no-pool"]
    its += ["--resize-size", 28, "--norm-mean", 0.5, "--norm-std", 0.5, "--log", "log"]
    command = ["tllib", "--recipe", "cdan-prototype", "--", checkout / EXAMPLES / "cdan.py", *its]
    status, printed = run_apart(*command, output=tmp_path / "out", prepare=offline)
    assert status == 0, printed
    run, latest = load(tmp_path / "log"), float(re.search(r"latest_acc1 = (\S+)", printed)[1])
    assert latest == 20 * sum(answer.label == CLASSES[0] for answer in run.predict(files[:5]))
    assert run.explain(files[:1])[0].evidence


@pytest.mark.parametrize(
    ("name", "head", "more", "step"),
    [("dann", "prototype", [], 5), ("cdan", "memory", ["-r", "--entropy"], 11), ("mdd", "prototype", [], 8)],
)
def test_a_killed_script_resumes_bit_for_bit(script, tmp_path, name, head, more, step):
    ours, its = ["--recipe", f"{name}-{head}", "--report", "off"], ["--epochs", 3, "--bottleneck-dim", 16, *more]
    script(f"{name}.py", ours, its, "whole")
    script(f"{name}.py", ours, its, prepare=partial(kill_at, step), status=-signal.SIGKILL)
    script(f"{name}.py", [*ours, "--resume"], its)
    assert differing(tmp_path / "whole", tmp_path / "log") == []


def test_the_loop_of_the_manual_trains_tllibs_own_classifiers_under_its_own_losses(checkout, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(checkout)
    register()
    from tllib.alignment import cdan, mdd
    from tllib.modules.domain_discriminator import DomainDiscriminator

    (x_s, labels_s), (x_t, _) = ((images[:40], labels[:40]) for images, labels in digits())
    domain_adv = cdan.ConditionalDomainAdversarialLoss(DomainDiscriminator(160, 16))
    kinds = [cdan.ImageClassifier, PrototypeClassifier, MemoryBankClassifier, mdd.ImageClassifier]
    for kind in kinds:
        torch.manual_seed(0)
        classifier, labeler = kind(small_backbone(), 10, 16, finetune=False), ConsistencyPseudoLabeler()
        optimizer = torch.optim.SGD(classifier.get_parameters(0.05), momentum=0.9)
        for _ in range(80):
            x = torch.cat([x_s, x_t])
            if kind is mdd.ImageClassifier:
                f = classifier.bottleneck(classifier.backbone(x))
                y, y_adv = classifier.head(f), classifier.adv_head(classifier.grl_layer(f))
                loss = -mdd.ClassificationMarginDisparityDiscrepancy()(y[:40], y_adv[:40], y[40:], y_adv[40:])
            else:
                y, f = classifier(x)
                loss = domain_adv(y[:40], f[:40], y[40:], f[40:])
            pseudo_loss, mask, _ = labeler(classifier, x_t, y[40:], f[40:], f[:40], labels_s)
            optimizer.zero_grad()
            (torch.nn.functional.cross_entropy(y[:40], labels_s) + loss + pseudo_loss).backward()
            optimizer.step()
        assert mask.any()
        assert (y[:40].argmax(1) == labels_s).float().mean() > 0.5


def test_domainnet_needs_only_the_domains_that_are_named(checkout, source, target, tmp_path):
    (root := tmp_path / "data" / "image_list").mkdir(parents=True)
    for name, domain in {"clipart": source, "sketch": target}.items():
        files = sorted(shutil.copytree(domain, root.parent / name).glob("*/*"))
        for split in ("train", "test"):
            (root / f"{name}_{split}.txt").write_text("".join(f"{f} {CLASSES.index(f.parent.name)}\n" for f in files))
    its = [root.parent, "-d", "DomainNet", "-s", "c", "-t", "s", "-a", "test_resnet.r160_in1k", *SMALL, *SHORT]
    command = ["tllib", "--", checkout / EXAMPLES / "erm.py", *its]
    status, printed = run_apart(*command, output=tmp_path / "out", prepare=failing_downloads)
    assert (status, "test_acc1" in printed) == (0, True), printed


@pytest.mark.parametrize(
    ("name", "its", "message"),
    [
        ("dann.py", ["-a", "ig_resnext101_32x8d", "-t", "nowhere"], "nowhere does not exist"),
        ("mdd.py", ["--lr", 1000, "--bottleneck-dim", 16], "Train again with a lower --lr,"),
    ],
    ids=["a renamed backbone", "divergence"],
)
def test_a_mistake_gets_a_short_message(script, name, its, message):
    printed = script(name, ["--head", "prototype"], its, status=1)
    assert message in printed.splitlines()[-1]
    assert len(printed.splitlines()[-1]) < 400
