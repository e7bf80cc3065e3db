"""Images that are deeper than 8 bits keep their picture, on one scale for a domain; large ones take turns in memory."""

import json
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from PIL import Image
from synthetic import differing, write_domain

from tcpl_plugin import TcplError, load
from tcpl_plugin.data import decoding
from tcpl_plugin.data.domains import read_domain
from tcpl_plugin.data.images import open_image
from tcpl_plugin.data.scaling import Scale, to_picture
from tcpl_plugin.runs.reader import StoredRun

RAMP = np.linspace(0, 1, 24 * 32).reshape(24, 32)
COLOUR = np.stack([RAMP, 1 - RAMP, RAMP**2], -1)


def save(file, values, **options):
    if file.suffix == ".tif":
        tifffile.imwrite(file, values, **options)
    elif values.ndim == 2:
        Image.fromarray(values).save(file)
    else:  # Pillow writes no 16-bit colour
        header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
        rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
        chunks = [b"IHDR" + header, b"IDAT" + rows, b"IEND"]
        framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
        file.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return file


def pictures(data, **options):
    domain = read_domain(data, **options)
    return [np.asarray(open_image(path, domain.scale), dtype=int) for path in domain.paths]


@pytest.mark.parametrize(
    ("name", "picture", "low", "high", "dtype", "options"),
    [
        *(("a.png", RAMP, 0, high, "u2", {}) for high in (255, 4095, 65535)),
        ("a.tif", RAMP, 0, 1023, "u2", {"byteorder": ">"}),
        ("a.tif", RAMP, 0, 255, "i4", {}),
        ("a.tif", RAMP, 29000, 30000, "u2", {}),
        ("a.tif", RAMP, -1000, 3000, "i2", {}),
        *(("a.tif", RAMP, *limits, "f4", {}) for limits in [(0, 1), (0, 65535), (-1, 1), (0, 0.01), (-2.1, 2.6)]),
        ("a.tif", RAMP, 0, 1, "f8", {}),
        ("a.png", COLOUR, 0, 4095, "u2", {}),
        *(("a.tif", COLOUR, 0, 2047, "u2", how) for how in ({}, {"compression": "zlib"}, {"byteorder": ">"})),
        ("a.tif", COLOUR, 0, 2047, "u2", {"photometric": "minisblack", "planarconfig": "contig"}),
        ("a.tif", COLOUR, 0, 2047, "u2", {"photometric": "rgb", "planarconfig": "separate"}),
        ("a.tif", COLOUR, 0, 1, "f4", {"photometric": "rgb"}),
    ],
)
def test_the_picture_comes_back(tmp_path, caplog, name, picture, low, high, dtype, options):
    values = (low + picture * (high - low)).astype(dtype)
    save(tmp_path / name, np.moveaxis(values, -1, 0) if "separate" in options.values() else values, **options)
    assert np.abs(pictures(tmp_path)[0] - 255 * np.atleast_3d(picture)).max() < 2
    assert ("--pixel-range" in caplog.text) == ((low, high, dtype[0]) not in [(0, 65535, "u"), (0, 1, "f")])


@pytest.mark.parametrize(
    ("high", "dtype", "stray"), [(1, "f4", np.nan), (1, "f4", 1.02), (1, "f4", -9999), (4095, "u2", 65535)]
)
def test_stray_values_do_not_set_the_scale(tmp_path, high, dtype, stray):
    values = (RAMP * high).astype(dtype)
    values[0] = stray
    assert np.abs(pictures(save(tmp_path / "a.tif", values))[0][1:, :, 0] - 255 * RAMP[1:]).max() < 2


def test_full_ranges_are_rounded_as_they_always_were(tmp_path):
    deep, floats = (COLOUR * 65535).astype("u2"), RAMP.astype("f4")
    expected = {
        save(tmp_path / "a.png", deep[..., 0]): Image.fromarray((deep[..., 0] / 257).round().astype("u1")),
        save(tmp_path / "b.png", deep): Image.open(tmp_path / "b.png"),
        save(tmp_path / "c.tif", floats): Image.fromarray(floats).point(lambda value: value * 255),
        save(tmp_path / "d.tif", floats * 200): Image.fromarray(floats * 200),
    }
    for file, image in expected.items():
        assert np.array_equal(pictures(file)[0], image.convert("RGB"))


def test_an_array_alone():
    assert np.asarray(to_picture(np.array([[0, 100, 900]], "u2"), Scale(integers=(0, 500)))).tolist() == [[0, 51, 255]]


def test_a_domain_has_one_scale_and_what_it_does_not_suit_is_named(tmp_path, caplog):
    for name, high in {"bright": 4095, "dim": 1023, "flat": 100}.items():
        save(tmp_path / f"{name}.png", (RAMP * high).astype("u2"))
    for _ in ("decoded", "remembered"):
        assert [picture.max() for picture in pictures(tmp_path)] == [255, 64, 6]
    assert "flat.png comes out nearly flat" in caplog.text
    assert [picture.max() for picture in pictures(tmp_path, pixel_range=(0, 1023))] == [255, 255, 25]
    assert "bright.png is clipped" in caplog.text
    assert "dim.png" not in caplog.text


def deepened(domain, folder, high):
    for file in domain.glob("*/*"):
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        save(folder / file.parent.name / file.name, (np.asarray(Image.open(file)) / 255 * high).round().astype("u2"))
    return folder


def test_going_on_keeps_the_runs_scales(train, tmp_path):
    plain = write_domain(tmp_path / "plain", seed=0, counts=2)
    source, target = deepened(plain, tmp_path / "s", 1023), deepened(plain, tmp_path / "t", 4095)
    earlier, bright = train(source=source, target=target), next(deepened(plain, tmp_path / "b", 9000).glob("*/*"))
    for more in (
        {"source": source, "target": [target, bright]},
        {"source": None, "target": deepened(plain, tmp_path / "d", 900)},
    ):
        assert StoredRun(train(from_run=earlier, **more)).card.scales == StoredRun(earlier).card.scales


def test_a_run_sees_deep_domains_as_their_pictures_and_keeps_their_scales(tcpl, train, tmp_path):
    plain = [write_domain(tmp_path / str(seed), seed=seed, counts=1) for seed in (0, 1)]
    source, target = deepened(plain[0], tmp_path / "s", 4095), deepened(plain[1], tmp_path / "t", 1023)
    run = train(source=source, target=target, head="linear")
    assert StoredRun(run).card.scales == {"source": Scale((0, 4095)), "target": Scale((0, 1023))}
    model, dim = load(run), deepened(plain[1], tmp_path / "dim", 255)
    for deep, picture in zip((source, target), plain, strict=True):
        assert [p.confidence for p in model.predict(deep)] == [p.confidence for p in model.predict(picture)]
    assert StoredRun(run).read(dim).scale == Scale((0, 1023))
    chosen, stored = (
        json.loads(tcpl("evaluate", run, *data).out) for data in [(dim, "--pixel-range=0,255"), (target,)]
    )
    assert chosen["by_class"] == stored["by_class"]
    assert differing(run, train(source=source, target=target, head="linear", target_pixel_range=(0, 2047)))


def test_pages_show_a_dim_image_on_the_runs_scale(train, tmp_path):
    source = deepened(write_domain(tmp_path / "plain", seed=0, counts=1), tmp_path / "deep", 1023)
    run = train(source=source, target=source, pixel_range=(0, 4095))
    load(run).explain(source, out=tmp_path / "why")
    brightest = [
        np.asarray(Image.open(file)).max() for file in [*run.glob("evidence/*.jpg"), *tmp_path.glob("why/*/*.jpg")]
    ]
    assert 50 < max(brightest) < 90


@pytest.mark.parametrize("flashes", [1, 2])
def test_a_saturated_frame_does_not_darken_the_others(tmp_path, caplog, flashes):
    for number in range(12):
        save(tmp_path / f"{number}.png", (RAMP * (4095 - number)).astype("u2"))
    for number in range(flashes):
        save(tmp_path / f"flash{number}.png", (65535 - RAMP * 60000 * number).astype("u2"))
    assert read_domain(tmp_path).scale == Scale((0, 4095))
    assert "flash0.png is clipped" in caplog.text


def test_two_cameras_in_one_folder_get_a_message(tmp_path):
    for high in (4000, 4001, 65000, 65001):
        save(tmp_path / f"{high}.png", (RAMP * high).astype("u2"))
    with pytest.raises(TcplError, match="give a folder or a list for each"):
        read_domain(tmp_path)


def test_each_source_has_its_own_range(train, tmp_path):
    plain = [write_domain(tmp_path / str(seed), seed=seed, counts=1) for seed in (0, 1)]
    deep = [deepened(plain[0], tmp_path / "a", 65535), deepened(plain[1], tmp_path / "b", 4095)]
    assert np.abs(np.array(pictures(deep)) - pictures(plain)).max() <= 1
    run = train(source=deep, head="linear")
    assert str(tmp_path) not in StoredRun(run).card.model_dump_json()
    assert [StoredRun(run).read(folder).scale.integers for folder in deep] == [(0, 65535), (0, 4095)]


def test_new_images_get_the_runs_range_or_a_message(train, tmp_path):
    plain = write_domain(tmp_path / "plain", seed=0, counts=1)
    source, dim, bright = (deepened(plain, tmp_path / str(high), high) for high in (4095, 2000, 65535))
    chosen = StoredRun(train(source=source, target=source, head="linear", pixel_range=(1500, 2500)))
    assert chosen.read(dim).scale == Scale((1500, 2500))
    measured = StoredRun(train(source=source, target=source, head="linear"))
    assert measured.read(dim).scale == Scale((0, 4095))
    with pytest.raises(TcplError, match=r"the run's range of 0 to 4095.*--pixel-range=0,65535"):
        measured.read(bright)


def test_many_images_that_a_measured_range_would_blacken_get_a_message(tmp_path):
    for number in range(10):
        save(tmp_path / f"{number}.png", (RAMP * (4000 + number)).astype("u2"))
    measured, chosen = Scale((0, 65535)), Scale((0, 65535), given=True)
    with pytest.raises(TcplError, match=r"do not suit.*--pixel-range"):
        read_domain(tmp_path, known_scales=[measured])
    assert read_domain(tmp_path / "0.png", known_scales=[measured]).scale == measured  # one dark frame
    assert read_domain(tmp_path, known_scales=[chosen]).scale == chosen


def test_a_deep_tiff_that_only_pillow_can_unpack(tmp_path):
    Image.fromarray((RAMP * 4095).astype("u2")).save(tmp_path / "a.tif", compression="tiff_lzw")
    assert np.abs(pictures(tmp_path)[0][..., 0] - 255 * RAMP).max() < 2


def test_the_true_cause_or_the_picture(tmp_path):
    save(tmp_path / "bands.tif", np.zeros((9, 9, 8), "u2"), photometric="minisblack", planarconfig="contig")
    (tmp_path / "cut.tif").write_bytes(save(tmp_path / "whole.tif", (RAMP * 999).astype("u2")).read_bytes()[:-500])
    (tmp_path / "phone.heic").write_bytes(b"\xff" * 9)
    for name, cause in {
        "bands.tif": "has 8 bands",
        "phone.heic": "is in a format that is not read",
        "cut.tif": "cannot be read",
    }.items():
        with pytest.raises(TcplError, match=cause):
            read_domain(tmp_path / name)
    Image.new("RGB", (9, 7), (200, 30, 30)).save(tmp_path / "a.avif")
    assert np.abs(pictures(tmp_path / "a.avif")[0] - (200, 30, 30)).max() <= 3


def test_large_images_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MOST_PIXELS_IN_PARALLEL", 99)
    Image.new("RGB", (10, 10)).save(tmp_path / "a.jpg")
    events = []

    def shrink(image):
        events.append("in")
        time.sleep(0.02)
        events.append("out")
        return image.reduce(2)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: open_image(tmp_path / "a.jpg", shrink=shrink), range(4)))
    assert events == ["in", "out"] * 4
