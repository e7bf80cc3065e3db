"""Finished runs' explanations: whether prototypes differ, and whether the contrast map finds what a margin rests on."""

import argparse
from collections import defaultdict
from pathlib import Path

import torch
from captum.attr import LayerGradCam
from common import print_hardware, print_table
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.data.domains import Domain
from tcpl_plugin.evaluation.explanations import contrast_maps, hottest_masks, moved_at_random
from tcpl_plugin.nn.augment import GREY
from tcpl_plugin.nn.head import Evidence, Head
from tcpl_plugin.nn.patches import grid_shape
from tcpl_plugin.nn.prototypes import PrototypeHead
from tcpl_plugin.runs.reader import StoredRun
from tcpl_plugin.training.passes import collect
from tcpl_plugin.utils.devices import without_tf32
from tcpl_plugin.utils.features import Features
from tcpl_plugin.utils.sampling import UNSET

NEAREST = 10
BATCH = 16


def centre_cells(boxes: Tensor, height: int, width: int) -> Tensor:
    """The cell at the centre of each box. A centre on a line between cells goes to the earlier one."""
    columns = ((boxes[..., 0] + boxes[..., 2]) / 2 * width - 0.01).floor()
    rows = ((boxes[..., 1] + boxes[..., 3]) / 2 * height - 0.01).floor()
    return (rows * width + columns).long()


def mean_correlations(evidence: Evidence) -> Tensor:
    """(B,), over the pairs of prototypes in use."""
    maps = evidence.maps.flatten(2)
    maps = F.normalize(maps - maps.mean(2, keepdim=True), dim=2)
    in_use = evidence.units != UNSET
    pairs = (in_use[:, :, None] & in_use[:, None]).triu(1)
    return (maps @ maps.mT * pairs).sum((1, 2)) / pairs.sum((1, 2))


def prototypes(run: StoredRun, target: Domain) -> dict[str, str]:
    """On the whole target. Maps and matches are those of each image's answer."""
    head = run.head

    def measure(encoded: Features) -> list[Tensor]:
        answers = head(encoded).logits.argmax(1)
        evidence = head.evidence(encoded, answers)
        by_patch, boxes = head.patch_similarities(encoded)
        grid = grid_shape(encoded.maps, head.options.grid)
        own = centre_cells(head.origins().boxes[answers], *grid)
        hits = centre_cells(evidence.boxes, *grid) == own
        chance = (centre_cells(boxes, *grid) == own[..., None]).float().mean(2)  # of a patch drawn at random
        return [answers, mean_correlations(evidence), hits, chance, by_patch.amax(1)]

    answers, correlations, hits, chance, nearness = collect("matching", *run.encoded(target), measure)
    labels, in_use = run.card.classes.required_labels(target), run.units_in_use()
    classes = torch.arange(len(in_use))
    of_its_class = (labels[nearness.topk(NEAREST, dim=0).indices] == classes[:, None]).float().mean(0)
    purity = (of_its_class * in_use).sum(1) / in_use.sum(1)
    precision = torch.stack([(labels[answers == c] == c).float().mean() for c in classes])
    answered = ~precision.isnan()
    own_cell, by_chance = hits[in_use[answers]].float().mean(), chance[in_use[answers]].mean()
    return {
        "Accuracy": f"{(answers == labels).float().mean():.1%}",
        "Correlation of a class's maps": f"{correlations.nanmean():.2f}",
        "Matches in the own cell, and times chance": f"{own_cell:.1%}, {own_cell / by_chance:.2f}",
        "Ten nearest of its class, and precision": f"{purity[answered].mean():.1%}, {precision[answered].mean():.1%}",
        "Classes where that is no lower": f"{(purity >= precision - 1e-6).sum()} of {answered.sum()}",
    }


class Margin(nn.Module):
    """From the backbone's last feature maps to the margin, for Grad-CAM on those maps."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.layer, self.head = nn.Identity(), head

    def forward(self, maps: Tensor, pairs: Tensor) -> Tensor:
        maps = self.layer(maps)
        return margins(self.head.scores(self.head(Features(maps, maps.mean((2, 3))))), pairs)


def margins(scores: Tensor, pairs: Tensor) -> Tensor:
    first, second = scores.gather(1, pairs).unbind(1)
    return first - second


def largest_gap(head: Head, encoded: Features, scores: Tensor, pairs: Tensor, contrast: Tensor) -> Tensor:
    """Of the terms from the score, of the contrast from the margin, and of a map of shares from its term."""
    evidence = head.evidence(encoded, pairs[:, 0])
    gaps = [contrast.sum((1, 2)) - margins(scores, pairs)]
    if getattr(head, "weights", None) is None:  # or other classes' prototypes have terms too
        gaps.append(evidence.contributions.sum(1) - scores.amax(1))
    if not isinstance(head, PrototypeHead):
        gaps.append((evidence.maps.sum((2, 3)) - evidence.contributions).flatten())
    return torch.cat(gaps).abs().amax(0, keepdim=True)


def greying(run: StoredRun, target: Domain, sample: int) -> dict[str, str]:
    """The margin over the runner-up that is lost when a fifth of the image is grey, as a share of the mean margin."""
    images = target.subset(range(min(sample, len(target))))
    views, preprocessing, head = run.views(images.paths, images.scale), run.card.preprocessing, run.head
    margin = Margin(head)
    grad_cam = LayerGradCam(margin, margin.layer)
    found, generator = defaultdict(list), torch.Generator().manual_seed(0)
    for rows in torch.arange(len(images)).split(BATCH):
        pixels = preprocessing.centre(views.pixels[rows]).cpu()
        encoded = run.classifier.encode(preprocessing.normalise(pixels.to(run.device)))
        scores = head.scores(head(encoded))
        pairs = scores.topk(2).indices
        contrast = contrast_maps(head, encoded, *pairs.T)
        # Without its ReLU, which would only leave ties among the cells that speak against the answer.
        cam = grad_cam.attribute(encoded.maps.clone().requires_grad_(), additional_forward_args=(pairs,))
        masks = {"contrast map": hottest_masks(contrast, pixels.shape[-1])}
        masks["Grad-CAM"] = hottest_masks(cam[:, 0], pixels.shape[-1])
        masks["random region"] = moved_at_random(masks["contrast map"], generator)
        for name, mask in masks.items():
            greyed = run.classifier(preprocessing.normalise(pixels.masked_fill(mask, GREY).to(run.device)))
            found[name].append(margins(scores, pairs) - margins(greyed, pairs))
        found["margin"].append(margins(scores, pairs))
        found["gap"].append(largest_gap(head, encoded, scores, pairs, contrast))
    lost = {name: torch.cat(parts) for name, parts in found.items()}
    gap, whole = lost.pop("gap").max(), lost.pop("margin").mean()
    lead = (lost["contrast map"] - lost["Grad-CAM"]) / whole
    return {f"Margin lost: {name}": f"{values.mean() / whole:.1%}" for name, values in lost.items()} | {
        "Lead over Grad-CAM ± standard error": f"{100 * lead.mean():+.1f} ± {100 * lead.std() / len(lead) ** 0.5:.1f}",
        "Largest gap in a sum": f"{gap:.0e}",
    }


@torch.no_grad()
@without_tf32()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="finished runs, frozen or fine-tuned, of a CNN")
    parser.add_argument("--target", type=Path, help="labelled images, in place of each run's own target")
    parser.add_argument("--sample", type=int, default=128, help="images to grey")
    arguments = parser.parse_args()
    columns = []
    for folder in arguments.runs:
        run = StoredRun(folder)
        target = run.training_domain("target", arguments.target)  # in a random order
        figures = prototypes(run, target) if isinstance(run.head, PrototypeHead) else {}
        columns.append(figures | greying(run, target, arguments.sample))
    names = max(columns, key=len)
    rows = [[name, *(column.get(name, "") for column in columns)] for name in names]
    print_table(["", *(folder.name for folder in arguments.runs)], rows)
    print_hardware()


if __name__ == "__main__":
    main()
