"""Cached feature maps and streamed images give what computing everything afresh gives."""

import os

import pytest
import torch
from synthetic import differing, write_domain

from tcpl_plugin.data import pixels
from tcpl_plugin.data.images import Preprocessing


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TCPL_CACHE", str(tmp_path / "cache"))
    return lambda: {file: file.stat().st_mtime_ns for file in sorted((tmp_path / "cache").glob("*.npy"))}


def test_a_second_run_reuses_the_cache_and_other_data_weights_or_views_do_not(train, cache, tmp_path):
    train(freeze_backbone=True)
    first = cache()
    train(freeze_backbone=True, recipe="idc", steps=3)
    assert cache() == first
    assert len(first) == 5
    added = []
    for change in [
        {"source": write_domain(tmp_path / "other", seed=7)},
        {"augment.cutout": 0.1},
        {"seed": 1},
        {"image_size": 20},
        {"precision": "bf16"},
    ]:
        before = len(cache())
        train(freeze_backbone=True, **change)
        added.append(len(cache()) - before)
    assert added == [1, 3, 5, 5, 5]  # here the seed makes the weights


def test_a_damaged_cache_is_rebuilt(train, cache):
    sound = train(freeze_backbone=True)
    stored = {file: file.read_bytes() for file in cache()}
    cut, emptied, flipped, garbled, _ = stored
    os.truncate(cut, 500)
    os.truncate(emptied, 0)
    flipped.write_bytes(stored[flipped][:999] + b"\x7f\x7f" + stored[flipped][1001:])
    garbled.write_bytes(stored[garbled].replace(b"}", b"(", 1))
    assert differing(train(freeze_backbone=True), sound) == []
    assert {file: file.read_bytes() for file in cache()} == stored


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
