"""Cached features and streamed images give what computing everything afresh gives."""

import os
import shutil
import sqlite3
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from synthetic import COMMITTEE, TINY, contents, differing, write_domain
from torch.nn.modules.module import register_module_forward_pre_hook

from tcpl_plugin import TcplError, load
from tcpl_plugin.config.settings import build_config
from tcpl_plugin.data import cache as row_store
from tcpl_plugin.data import feature_cache, inspection
from tcpl_plugin.data import views as pixels
from tcpl_plugin.data.domains import read_domain
from tcpl_plugin.data.feature_cache import Encoder
from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.data.views import ImageViews
from tcpl_plugin.training.encoding import frozen_views, starting_backbone


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TCPL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def encoded(monkeypatch):
    """The size of each batch that is encoded."""
    sizes, encode = [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda self, images: sizes.append(len(images)) or encode(self, images))
    return sizes


@pytest.fixture(scope="module")
def domain(source):
    return read_domain(source)


def cached(domain, strong_views=0, backbone=None, **changes):
    config = build_config(TINY | changes)
    backbone, size = backbone or starting_backbone(config, torch.device(config.device)), config.image_size
    return frozen_views(
        config,
        domain,
        backbone,
        Preprocessing(size, size, backbone.preprocessing.mean, backbone.preprocessing.std),
        strong_views,
    )


def everything(views, strong_views=0, indices=None):
    indices = torch.arange(len(views)) if indices is None else indices
    found = [views.clean(indices), *(views.strong(indices, None, member) for member in range(strong_views))]
    return {f"{name} {n}": part.cpu() for n, one in enumerate(found) for name, part in one._asdict().items()}


def test_one_image_more_in_a_hundred_is_all_that_is_encoded(train, cache, encoded, tmp_path):
    target = write_domain(tmp_path / "target", seed=3, counts=(34, 33, 34), size=(16, 16))
    late = (target / "mug" / "2-0.png").rename(tmp_path / "late.png")
    train(freeze_backbone=True, target=target)
    assert sum(encoded) == 24 + 100
    files = sorted(cache.iterdir())
    encoded.clear()
    late.rename(target / "mug" / "2-0.png")
    warm = train(freeze_backbone=True, target=target)
    assert encoded == [1]
    assert sorted(cache.iterdir()) == files
    shutil.rmtree(cache)
    assert differing(train(freeze_backbone=True, target=target), warm) == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_features_do_not_depend_on_the_sets_that_came_before(domain, cache, device):
    cold = everything(cached(domain, 2, device=device), 2)
    assert not torch.equal(cold["maps 1"], cold["maps 2"])
    shutil.rmtree(cache)
    for earlier in ([5], [20, 3, 3, 11]):
        cached(domain.subset(earlier), 2, device=device)
    assert differing(everything(cached(domain, 2, device=device), 2), cold) == []


def test_a_transformers_features_do_not_depend_on_an_images_place_in_its_batch(domain, cache):
    config = build_config(TINY | {"backbone": "test_vit", "image_size": 32})
    settings = {"backbone": starting_backbone(config, torch.device("cpu")), "image_size": 32}
    cold = everything(cached(domain, **settings))
    shutil.rmtree(cache)
    cached(domain.subset([20, 3, 11]), **settings)
    assert differing(everything(cached(domain, **settings)), cold) == []


def test_other_weights_or_views_are_encoded_anew(domain, encoded):
    few, added = domain.subset([0, 1]), []
    changes = [{}, {"pooled_output": False}, {"augment.cutout": 0.1}, {"seed": 1}, {"image_size": 20}]
    for change in [*changes, {"precision": "bf16"}]:
        encoded.clear()
        cached(few, 1, **change)
        added.append(sum(encoded))
    assert added == [4, 0, 2, 4, 4, 4]  # here the seed makes the weights


@pytest.mark.parametrize("own", [True, False])
def test_it_holds_what_the_backbone_gives(domain, own):
    config = build_config(TINY | {"backbone": "test_vit", "image_size": 32, "pooled_output": own})
    backbone, indices = starting_backbone(config, torch.device("cpu")), torch.tensor([7, 2, 7, 23])
    views = cached(domain, backbone=backbone, image_size=32)
    images = ImageViews(
        domain.paths,
        Preprocessing(32, 32, backbone.preprocessing.mean, backbone.preprocessing.std),
        None,
        torch.device("cpu"),
    )
    torch.testing.assert_close(views.clean(indices), backbone.encode(images.clean(indices)), rtol=1e-3, atol=1e-3)
    assert torch.equal(views.pooled().clean(indices).pooled, views.clean(indices).pooled)


def test_a_step_takes_one_of_each_images_strong_views(domain):
    views, indices = cached(domain, 2), torch.tensor([9, 1, 9, 4, 17, 0, 3, 22])
    fixed, mixed = everything(views, 2, indices), views.strong(indices, torch.Generator().manual_seed(0))
    members = torch.randint(2, (8,), generator=torch.Generator().manual_seed(0)).tolist()
    for name, part in mixed._asdict().items():
        assert torch.equal(part, torch.stack([fixed[f"{name} {member + 1}"][n] for n, member in enumerate(members)]))


def test_a_warm_start_reads_only_what_is_asked_for(domain, monkeypatch):
    cached(domain)
    sizes, checksum = [], row_store._checksum
    monkeypatch.setattr(row_store, "_checksum", lambda digest, row: sizes.append(len(row)) or checksum(digest, row))
    views = cached(domain)
    views.pooled()
    assert sizes == [96 * 4] * 24
    views.clean(torch.tensor([3]))
    assert sizes[24:] == [4 * 4 * 96 * 2, 96 * 4]


def flip_a_value(file):
    with sqlite3.connect(file) as database:
        (value,) = database.execute("SELECT value FROM pooled").fetchone()
    database.close()
    file.write_bytes(file.read_bytes().replace(value, value[::-1]))


DAMAGES = {
    "cut": lambda file: os.truncate(file, file.stat().st_size // 2 + 1),
    "deleted": lambda file: file.unlink(),
    "flipped": flip_a_value,
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_is_repaired_for_good(domain, cache, encoded, damage):
    sound = everything(cached(domain))
    DAMAGES[damage](*cache.iterdir())
    encoded.clear()
    assert differing(everything(cached(domain)), sound) == []
    assert sum(encoded) == (1 if damage == "flipped" else 24)
    encoded.clear()
    assert differing(everything(cached(domain)), sound) == []
    assert encoded == []


def test_a_run_outlives_a_cache_that_is_cleared_and_filled_in_another_order(domain, tcpl):
    views = cached(domain)
    sound = everything(views)
    tcpl("cache", "--clear")
    cached(domain.subset(range(23, 2, -1)))
    assert differing(everything(views), sound) == []


def test_an_interrupted_encoding_goes_on(domain, encoded, monkeypatch):
    def stop_at_the_third(view, indices, encode=feature_cache.EncodedView.encode):
        if len(encoded) == 2:
            raise KeyboardInterrupt
        encode(view, indices)

    with monkeypatch.context() as patch:
        patch.setattr(feature_cache.EncodedView, "encode", stop_at_the_third)
        with pytest.raises(KeyboardInterrupt):
            cached(domain, 1)
    cached(domain, 1)
    assert sum(encoded) == 48


WRITER = """
import os, sys
from tcpl_plugin.data.cache import RowStore

class Fatal(list):
    def __iter__(self):
        yield from self[:-1]
        os._exit(9)

store = RowStore("key", ["number"])
if sys.argv[1] == "killed":  # past SQLite's own buffer, so that the file has been changed
    store.write(list("0123456789"), {"number": Fatal([bytes(2**20)] * 10)})
for number in range(int(sys.argv[1]), 40, 2):
    store.write([str(number)], {"number": [bytes([number])]})
"""


def test_several_writers_at_once_and_one_that_is_killed(cache):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, first]) for first in "010"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert subprocess.run([sys.executable, "-c", WRITER, "killed"], check=False).returncode == 9
    assert len(list(cache.glob("*-journal"))) == 1
    expected = {str(number): bytes([number]) for number in range(40)}
    assert row_store.RowStore("key", ["number"]).read("number", expected) == expected


def test_a_disk_that_fills_up_is_named_and_loses_no_earlier_row(monkeypatch):
    def small(*arguments, connect=sqlite3.connect, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 8")
        return database

    store = row_store.RowStore("key", ["number"])
    store.write(["a"], {"number": [b"1"]})
    monkeypatch.setattr(sqlite3, "connect", small)
    with pytest.raises(TcplError, match="disk is full"):
        store.write(["a", "b"], {"number": [b"2", bytes(2**20)]})
    assert store.read("number", "ab") == {"a": b"1"}


def test_an_image_that_was_found_sound_is_not_decoded_again(source, monkeypatch):
    decoded, check, paths = [], inspection._fault_or_levels, sorted(source.glob("*/*"))
    monkeypatch.setattr(inspection, "_fault_or_levels", lambda path, **how: decoded.append(path) or check(path, **how))
    inspection.inspect_files(paths[1:])
    inspection.inspect_files(paths)
    assert sorted(decoded) == paths


def test_a_disk_too_small_for_both_domains_is_named_before_anything_is_encoded(train, encoded, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=400 * 1024))
    with pytest.raises(TcplError, match=r"120 views of these images needs 450\.0 KiB in .+ 400\.0 KiB free"):
        train(freeze_backbone=True, **COMMITTEE | {"committee.views": 3})
    assert encoded == []


def test_a_read_only_cache_serves_what_it_has_and_names_what_it_lacks(domain, cache, monkeypatch):
    sound, before = everything(cached(domain)), contents(cache)
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda file, **how: connect(file.partition("=")[0] + "=ro", **how))
    assert differing(everything(cached(domain)), sound) == []
    with pytest.raises(TcplError, match="set TCPL_CACHE to another folder"):
        cached(domain, 1)
    assert contents(cache) == before


def test_clearing_removes_our_files_and_no_others(source, cache, tcpl):
    assert tcpl("cache").out == f"0.0 KiB in {cache}\n"
    (cache / "photos").mkdir(parents=True)
    for name in ["notes.txt", "photos/a.tcpl-maps", f"{'a' * 32}.lock", f"{'a' * 32}.levels", f"{'c' * 32}.npy"]:
        (cache / name).write_text("mine")
    theirs = contents(cache)
    cached(read_domain(source))
    (cache / f".tcpl-partial-{'d' * 32}.tcpl-text").touch()
    size = sum(map(len, contents(cache).values())) - sum(map(len, theirs.values()))
    assert tcpl("cache").out == f"{size / 1024:.1f} KiB in {cache}\n"
    assert tcpl("cache", "--clear").out.startswith(f"Removed {size / 1024:.1f} KiB")
    assert contents(cache) == theirs


def test_streaming_trains_the_same_model(train):
    assert differing(train(steps=12, image_cache_gib=0), train(steps=12)) == []


def test_the_stream_decodes_once_what_it_can_keep_and_keeps_no_more(source, monkeypatch):
    decoded, decode = [], pixels.decode
    monkeypatch.setattr(pixels, "decode", lambda path, how: decoded.append(path) or decode(path, how))
    paths = sorted(source.glob("*/*"))
    stream = pixels.StreamedPixels(paths, Preprocessing(8, 8, [0] * 3, [1] * 3), torch.device("cpu"), capacity=10)
    for index in [*range(12), 11, 2, 1]:
        assert torch.equal(
            stream[torch.tensor([index])][0, :, 0, 0], torch.tensor(decode(paths[index], stream._preprocessing)[0, 0])
        )
    assert decoded == [*paths[:12], paths[1]]


def test_resident_images_are_decoded_at_their_first_use_and_once(source, monkeypatch):
    decoded, decode = [], pixels.decode
    monkeypatch.setattr(pixels, "decode", lambda path, how: decoded.append(path) or decode(path, how))
    monkeypatch.setattr(pixels, "DECODING_BATCH", 5)
    paths, how = sorted(source.glob("*/*")), Preprocessing(8, 8, [0] * 3, [1] * 3)
    resident = pixels.open_pixels(paths, how, torch.device("cpu"), memory_gib=1)
    assert decoded == []
    for index, path in enumerate(paths):
        assert torch.equal(resident[torch.tensor([index])][0].permute(1, 2, 0), torch.tensor(decode(path, how)))
    assert sorted(decoded) == paths


def test_a_frozen_run_explains_alike_from_the_cache_and_encodes_nothing_again(train, target, tmp_path):
    run, sizes = train(freeze_backbone=True), []

    def note(module, inputs):
        if isinstance(module, torch.nn.Conv2d) and inputs[0].shape[1] == 3:
            sizes[-1] += len(inputs[0])

    for name in ("cold", "warm"):
        opened = load(run)
        sizes.append(0)
        with register_module_forward_pre_hook(note):
            opened.explain(target, out=tmp_path / name)
    assert sizes[0] > sizes[1] == 1  # which measures the grid
    cold, warm = (np.load(tmp_path / name / "cited_maps.npz") for name in ("cold", "warm"))
    assert all(np.array_equal(cold[row], warm[row]) for row in cold)
