"""The bar that each of the audit's measures should clear, and a sentence on whether it does."""

from typing import Any, NamedTuple


class Bar(NamedTuple):
    finding: str
    style: str
    least: float | None = None
    below: float = float("inf")

    def sentence(self, value: float) -> str:
        clears = value < self.below if self.least is None else value >= self.least
        bar = f"under {self.below:{self.style}}" if self.least is None else f"at least {self.least:{self.style}}"
        return f"{'Good' if clears else 'Weak'}: {self.finding.format(format(value, self.style))} (the bar is {bar})."


BARS = {
    "shown_share": Bar("the pictures that are shown carry {} of the score", ".0%", least=0.95),
    "labelled_share": Bar("a person labelled {} of the evidence that is shown", ".0%", least=1),
    "deletion": Bar("deleting the evidence costs {} times as much score as deleting at random", ".1f", least=4),
    "median_box_area": Bar("the median box covers {} of the image", ".0%", below=0.2),
    "overlap_of_boxes": Bar("an answer's boxes overlap each other by {}", ".2f", below=0.3),
    "evidence_stability": Bar("{} of the evidence stays as it is under the worst small change", ".0%", least=0.85),
    "stability": Bar("{} of the answers stay the same under the worst small change", ".0%", least=0.85),
    "box_movement": Bar("with noise all around it, the main box overlaps its old place by {}", ".2f", least=0.5),
    "evidence_for_90_percent": Bar("{} pieces of evidence make 90% of a score", ".0f", below=4),
    "class_purity": Bar("{} of the source images nearest to the evidence are of its class", ".0%", least=0.85),
    "cross_domain_consistency": Bar("{} of the evidence finds its own class among these images", ".0%", least=0.85),
    "redundancy": Bar("{} of the evidence only repeats other evidence of its class", ".0%", below=0.2),
}


def verdicts(measures: dict[str, Any]) -> dict[str, str]:
    """For each measure that applies to the run."""
    deletion = measures["deletion"]
    values = measures | {
        "deletion": deletion["ratio"],
        "stability": min(kept["same_answer"] for kept in measures["stability"].values()),
        "box_movement": measures["box_movement"] and measures["box_movement"]["box_overlap"],
        "cross_domain_consistency": measures["cross_domain_consistency"]["share"],
    }
    sentences = {name: bar.sentence(values[name]) for name, bar in BARS.items() if values[name] is not None}
    if deletion["ratio"] is None:
        sentences["deletion"] = (
            "Good: deleting the evidence lowers the score, and deleting at random does not."
            if deletion["shown"][-1] > 0
            else "Weak: deleting the evidence does not lower the score."
        )
    return sentences
