"""Fine-tuning ResNet-18 at a size that a CPU can afford, beside the frozen run at the same size."""

from common import print_table
from pairs import RESNET, Bench, Pair, arrow

from tcpl_plugin.config import recipes

FROZEN = RESNET | {"image_size": 112}
TUNED = FROZEN | {"freeze_backbone": False, "steps": 300, "batch_size": 16}
OURS = recipes.resolve("tcpl", {}).model_dump(include={"optimizer", "freeze_batch_norm", "augment"})
CDAN = TUNED | {"recipe": "cdan", "cdan.ramp_steps": 100}
RUNS = {
    "frozen tcpl": FROZEN,
    "tcpl": TUNED,
    "cdan": CDAN,
    "cdan, trained as tcpl is": CDAN | OURS,
    "source-only": TUNED | {"recipe": "source-only"},
}


def print_runs(bench: Bench, pair: Pair, *names: str) -> None:
    found = [bench.run(pair, f"{name} at 112", **RUNS[name])["accuracy"] for name in names]
    print_table(["Task", *names], [[arrow(pair.name), *found]])


def aerial(bench: Bench) -> None:
    print_runs(bench, bench.pair("RM"), "frozen tcpl", "tcpl", "cdan, trained as tcpl is")


def office(bench: Bench) -> None:
    print_runs(bench, bench.pair("AW"), "frozen tcpl", "tcpl", "cdan, trained as tcpl is")


def tail(bench: Bench) -> None:
    print_runs(bench, bench.pair("RM", "tail"), "source-only", "tcpl")


def tllib_schedule(bench: Bench) -> None:
    for letters in ("RM", "AW"):
        print_runs(bench, bench.pair(letters), "cdan")


if __name__ == "__main__":
    Bench.main(__doc__, aerial, office, tail, tllib_schedule)
