"""`tcpl figure`, and `Run.figure`."""

import pytest
import torch
from synthetic import CLASSES, write_domain

from tcpl_plugin import load
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.runs.run import Run


def captions(figure):
    return [axes.texts[0].get_text() for axes in figure.axes]


@pytest.mark.parametrize(
    ("head", "name", "start"),
    [("prototype", "a.pdf", b"%PDF"), ("memory", "a.png", b"\x89PNG"), ("examples", "a.svg", b"<?xml")],
)
def test_the_suffix_chooses_the_format(tcpl, trained, tmp_path, head, name, start):
    assert tcpl("figure", trained(head), "--out", tmp_path / name, "--classes", "mug").status == 0
    written = (tmp_path / name).read_bytes()
    assert written.startswith(start)
    assert b"/Type3" not in written


def test_a_prototype_stands_beside_its_nearest_patches_but_not_its_own(trained, source, target):
    figure, run = load(trained("prototype")).figure("mug"), StoredRun(trained("prototype"))
    assert set(CLASSES) & {text.get_text() for text in figure.texts} == {"mug"}
    label, expected = run.card.classes.names.index("mug"), ["no. 0"]
    own = run.store.original(*run.head.origins().key(label, 0))
    for folder in (source, target):
        paths = [path for path in folder.glob("*/*") if path != own]
        with torch.no_grad():
            encoded = run.classifier.encode(run.views(paths).clean(torch.arange(len(paths))))
            nearest = run.head.patch_similarities(encoded)[0][:, :, label, 0].amax(1)
        expected += [f"{similarity:.2f}" for similarity in nearest.topk(3).values]
    assert captions(figure)[:7] == expected
    assert [len(axes.patches) for axes in figure.axes] == [1] * 21


def test_a_memory_shows_its_extreme_values_and_says_who_reads_them(trained):
    run = StoredRun(trained("memory"))
    run.head.bank.values[run.card.classes.names.index("mug"), :2] = torch.tensor([0.1, 1.01])
    shown = captions(Run(run).figure(["mug"]))
    assert [shown[0], shown[4]] == ["value 1.010", "value 0.100"]
    assert shown[1].endswith(", read")
    assert all(caption.endswith(", not read") for caption in shown[5:])


def test_names_stay_text_and_a_backbone_with_no_grid_gets_no_boxes(train, tmp_path):
    names = ["$x_$ \\frac", "<b>y"]
    source, target = (write_domain(tmp_path / str(n), seed=n, classes=names, counts=4) for n in range(2))
    run = train(
        tmp_path / "run", source=source, target=target, head="prototype", backbone="dtn", image_size=32, steps=2
    )
    figure = load(run).figure(out=tmp_path / "figure.svg")
    assert {*names, "Nearest target images"} <= {text.get_text() for text in figure.texts}
    assert not any(axes.patches for axes in figure.axes)


def test_what_is_refused(refused, trained, tmp_path):
    run, out = trained("prototype"), tmp_path / "figure.png"
    assert "'mug'" in refused("figure", run, "--out", out, "--classes", "mugg")
    assert ".pdf, .png or .svg" in refused("figure", run, "--out", tmp_path / "figure.doc")
    assert "1 or more" in refused("figure", run, "--out", out, "--sample", 0)
    assert "keeps no evidence" in refused("figure", trained("linear"), "--out", out)
    out.write_text("mine")
    assert "would be replaced" in refused("figure", run, "--out", out)
    assert out.read_text() == "mine"
