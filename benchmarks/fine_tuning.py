"""Fine-tuning ResNet-18 at a size that a CPU can afford, beside the frozen run at the same size."""

from common import print_hardware, print_table
from pairs import RESNET, Bench, arrow

FROZEN = RESNET | {"image_size": 96}
TUNED = FROZEN | {"freeze_backbone": False, "steps": 300, "batch_size": 16}
RUNS = {
    "frozen tcpl": FROZEN,
    "tcpl": TUNED | {"committee.refreshes": 3},
    "cdan": TUNED | {"recipe": "cdan", "cdan.ramp_steps": 100},
    "source-only": TUNED | {"recipe": "source-only"},
}
PARTS = {
    "aerial": (("RM",), ["frozen tcpl", "tcpl", "cdan"]),
    "office": (("AW",), ["frozen tcpl", "tcpl", "cdan"]),
    "tail": (("RM", "tail"), ["tcpl", "source-only"]),
}

if __name__ == "__main__":
    bench, rows = Bench(__doc__, list(PARTS)), []
    for task, names in map(PARTS.get, bench.parts):
        pair = bench.pair(*task)
        found = {name: bench.run(pair, f"{name} at 96", **RUNS[name])["accuracy"] for name in names}
        rows.append([arrow(pair.name), *(found.get(name, "") for name in RUNS)])
    print_table(["Task", *RUNS], rows)
    print_hardware()
