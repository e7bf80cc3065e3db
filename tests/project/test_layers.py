"""Imports point only down the table in docs/architecture.md."""

import re
from pathlib import Path

PROJECT = Path(__file__).parents[2]


def test_no_module_imports_from_a_layer_above_it():
    table = (PROJECT / "docs" / "architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`.+?) \|", table, re.MULTILINE)
    depth = {name: number for number, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}
    upward = []
    for file in (PROJECT / "tcpl_plugin").rglob("*.py"):
        layer = file.relative_to(PROJECT).with_suffix("").parts[1]
        imports = re.findall(r"from tcpl_plugin(?:\.(\w+)| import (.+))", file.read_text(encoding="utf-8"))
        names = [name for module, several in imports for name in (module or several).split(", ")]
        names = [name for name in names if not name.startswith("__")]
        upward += [(file.name, name) for name in names if not layer.startswith("__") and depth[name] < depth[layer]]
    assert upward == []
