"""Installed outside the checkout, the package trains with a shipped recipe and writes its report."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from synthetic import TINY, flags

PROJECT = Path(__file__).parents[2]


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


@pytest.mark.parametrize("origin", [pytest.param("wheel", marks=pytest.mark.slow), "git"])  # git builds a wheel too
def test_an_installed_copy_trains(source, target, tmp_path, origin):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(PROJECT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests"))
    shutil.rmtree(copy / "runs", ignore_errors=True)
    pip, alone = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if origin == "wheel":
        run(*pip, "wheel", *alone, "--wheel-dir", tmp_path, copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for command in (
            ["init", "-q"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-qm", "."],
        ):
            run("git", *command, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    run(*pip, "install", *alone, "--target", site, requirement)
    shutil.rmtree(copy)

    shipped, ours = (
        {file.relative_to(top) for file in top.glob("tcpl_plugin/**/*.*") if file.suffix != ".pyc"}
        for top in (site, PROJECT)
    )
    assert shipped == ours | {"tcpl_plugin" / file.relative_to(PROJECT) for file in PROJECT.glob("recipes/**/*.*")}
    arguments = [
        "train",
        "--recipe",
        "idc",
        "--source",
        source,
        "--target",
        target,
        "--out",
        "run",
        *flags(TINY),
        "--report",
    ]
    run(sys.executable, site / "bin" / "tcpl", *arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert (tmp_path / "run" / "report" / "gallery.html").is_file()
