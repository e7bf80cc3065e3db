"""How often the verdict, the promised accuracy and the warning of changed images are right, on the bench's features.

    python benchmarks/trust.py DATA --features FOLDER [--parts verdict confidence promise shift]

Whatever is slow to compute is kept in FOLDER/trust, or in --keep. Remove that after changing a labeler.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from bench_tasks import Bench, Task
from PIL import Image, ImageFilter
from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.data.images import Preprocessing
from tcpl_plugin.evaluation.confidence import empty_pictures, fit_confidence, fit_reference, has_shifted
from tcpl_plugin.evaluation.predictions import rejection_curve
from tcpl_plugin.evaluation.verdict import measure_gain
from tcpl_plugin.labelers.proposal import Proposal, propose
from tcpl_plugin.nn.linear import LinearHead
from tcpl_plugin.nn.losses import Mcc
from tcpl_plugin.runs.accepting import threshold_for
from tcpl_plugin.utils.sampling import UNSET

STEPS, BATCH, RATE = 300, 32, 3e-3
BLUR_RADIUS = 2
THIRD_DOMAINS = {
    "merced": "rsscn",
    "rsscn": "merced",
    "webcam": "dslr",
    "art": "photo",
    "cartoon": "art",
    "poly": "mono",
}


def verdict() -> None:
    """Twenty labels of the changed answers, 20 draws a run."""
    found, generator = defaultdict(list), np.random.default_rng(0)
    for task, method in product(tasks(), ("auto", "spl", "mcc")):
        after = answers_of(task, method).numpy()
        before, truth = task.probe(task.target).argmax(1).numpy(), task.truth.numpy()
        changed, gain = np.flatnonzero(before != after), 100 * ((after == truth).mean() - (before == truth).mean())
        groups = {"all": True, "lost": gain < 0, "lost 5": gain <= -5, "gained 5": gain >= 5}
        for _ in range(20 * bool(len(changed))):
            sampled = np.isin(np.arange(len(truth)), generator.permutation(changed)[:20])
            said = measure_gain(before, after, np.where(sampled, truth, UNSET), sampled)
            low, high = said["gain_interval"]
            row = [said["verdict"] == word for word in ("helped", "unsure", "harmed")] + [
                low - 1e-6 <= gain <= high + 1e-6
            ]
            for group in filter(groups.get, groups):
                found[group].append(row)
                found[f"{group}, {method}"].append(row)
    print("runs: how many; % helped, unsure, harmed, and of intervals that hold the gain")
    for group, rows in sorted(found.items()):
        print(f"{group:16} {len(rows) // 20:4}", percent(rows))


def confidence() -> None:
    """How well each confidence ranks the default's answers, and what blank and noise images get."""
    areas, highest = defaultdict(list), 0.0
    for task in (task for task in tasks() if task.draw == 0):
        answers, softmax = proposal(task).labels, task.probe(task.target).softmax(1)
        correct, (ours, empty) = (answers == task.truth).numpy(), confidences(task, answers)
        areas["no ranking"].append(100 * correct.mean())
        of_the_source = softmax.gather(1, answers[:, None])[:, 0].numpy()
        for name, values in {"the source-only softmax": of_the_source, "ours": ours}.items():
            areas[name].append(rejection_curve(correct, values)["area"])
        highest = max(highest, float(empty.max()))
    print("area under the rejection curve:", {name: round(float(np.mean(values)), 1) for name, values in areas.items()})
    print(f"the most that a blank or noise image can get, on any task: {highest:.2f}")


def promise() -> None:
    """200 draws of 100 labels on each whole pair."""
    generator = np.random.default_rng(0)
    print("pair, accuracy; then at 0.9 and at 0.95: % accepted, % of draws that miss on all, and on the unlabelled")
    for task in (task for task in tasks() if task.shape == "whole"):
        answers = proposal(task).labels
        sure, correct, results = confidences(task, answers)[0], (answers == task.truth).numpy(), []
        for least in (0.9, 0.95):
            rows = []
            for _ in range(200):
                drawn = generator.permutation(len(sure)) < 100
                accepted = sure >= threshold_for(least, sure[drawn], correct[drawn]).confidence
                misses = [correct[part].sum() < least * part.sum() for part in (accepted, accepted & ~drawn)]
                rows.append([accepted.mean(), *misses])
            results.append(percent(rows))
        print(f"{task.name:26} {100 * correct.mean():5.1f}", *results)


def shift() -> None:
    """100 batches of 100 images, each time with other images held out of the target."""
    generator, blanks = np.random.default_rng(0), unseen_empty_images()[:8]
    print("target: % of batches that are warned of, if unseen, blurred, of a third domain, a fifth blank, of one class")
    for task in {
        task.pair[1]: task for task in tasks() if task.shape == "whole" and task.pair[1] in THIRD_DOMAINS
    }.values():
        name, labels, rows = task.pair[1], proposal(task).labels, []
        third, blurred = domain(THIRD_DOMAINS[name])["pooled"], blurred_images(name, task.rows[:120])
        for _ in range(100):
            order = torch.from_numpy(generator.permutation(len(labels)))
            batch, rest = task.target[order[:100]], order[100:]
            reference = fit_reference(task.target[rest], labels[rest])
            others = [pool[generator.permutation(len(pool))[:100]] for pool in (blurred, third)]
            with_blanks = torch.cat([batch[:80], blanks[generator.integers(len(blanks), size=20)]])
            one_class = batch[task.truth[order[:100]] == task.truth[order[0]]]
            rows.append([has_shifted(pooled, reference) for pooled in (batch, *others, with_blanks, one_class)])
        print(f"{name:8}", percent(rows))


def mcc_answers(task: Task) -> Tensor:
    """Of a linear head that is trained with MCC."""
    torch.manual_seed(0)
    head = LinearHead(task.source.shape[1], task.num_classes)
    optimizer, mcc = torch.optim.AdamW(head.parameters(), fused=True), Mcc(head.features_dim, task.num_classes)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = RATE * (1 + math.cos(math.pi * step / STEPS)) / 2
        rows, others = (torch.randint(len(part), (BATCH,)) for part in (task.source, task.target))
        output = head(torch.cat([task.source[rows], task.target[others]])[..., None, None])
        source, target = output.rows(0, BATCH), output.rows(BATCH, 2 * BATCH)
        optimizer.zero_grad()
        (F.cross_entropy(source.logits, task.labels[rows]) + mcc(source, target)).backward()
        optimizer.step()
    return head.eval()(task.target[..., None, None]).logits.argmax(1)


def answers_of(task: Task, method: str) -> Tensor:
    return kept(f"mcc {task.name}", lambda: mcc_answers(task)) if method == "mcc" else proposal(task, method).labels


def proposal(task: Task, labeler: str = "auto") -> Proposal:
    return kept(
        f"{labeler} {task.name}", lambda: propose(*task.arrays, labeler=labeler, baseline=task.probe(task.target))
    )


def confidences(task: Task, answers: Tensor) -> tuple[np.ndarray, Tensor]:
    """Of the target's `answers`, as in `Classifier.decide`; and the most that blank and noise images can get."""
    fitted = fit_confidence((task.source, task.labels), task.target, proposal(task), blanks_of_a_run())
    sure = fitted.neighbours_labels(task.target).gather(1, answers[:, None])[:, 0] * fitted.content(task.target)
    return sure.numpy(), fitted.content(unseen_empty_images())


@cache
def blanks_of_a_run() -> Tensor:
    imagenet = Preprocessing(224, 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    return kept("blanks", lambda: network()(imagenet.normalise(empty_pictures(224))))


@cache
def unseen_empty_images() -> Tensor:
    """Eight plain colours, and noise of several sizes, none of which a run has seen."""
    generator = np.random.default_rng(0)
    arrays = [np.full((256, 256, 3), colour) for colour in generator.integers(256, size=(8, 3))]
    arrays += [generator.integers(256, size=(side, side, 3)) for side in (32, 64, 128, 256, 600)]
    arrays += [generator.normal(128, deviation, (256, 256)).clip(0, 255) for deviation in (2, 15, 40)]
    return kept("empty", lambda: encoded([Image.fromarray(array.astype(np.uint8)) for array in arrays]))


def blurred_images(name: str, rows: Tensor) -> Tensor:
    paths, blur = [domain(name)["paths"][row] for row in rows], ImageFilter.GaussianBlur(BLUR_RADIUS)
    return kept(f"blurred {name}", lambda: encoded([Image.open(path).convert("RGB").filter(blur) for path in paths]))


def encoded(images: list[Image.Image]) -> Tensor:
    import timm

    transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=network()))
    inputs = torch.stack([transform(image.convert("RGB")) for image in images])
    return torch.cat([network()(batch) for batch in inputs.split(16)])


@cache
def network() -> torch.nn.Module:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval().requires_grad_(False)


def domain(name: str) -> dict[str, Any]:
    return torch.load(ARGUMENTS.features / f"{name}.pt")


@cache
def tasks() -> list[Task]:
    return list(Bench(ARGUMENTS.data, ARGUMENTS.features).tasks())


def kept(name: str, compute: Callable[[], Any]) -> Any:
    file = (ARGUMENTS.keep or ARGUMENTS.features / "trust") / f"{name}.pt"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(compute(), file)
    with torch.serialization.safe_globals([Proposal]):
        return torch.load(file)


def percent(rows: list[list[Any]]) -> list[float]:
    return (100 * np.mean(rows, 0)).round(1).tolist()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (verdict, confidence, promise, shift)}
    parser = argparse.ArgumentParser(description=__doc__)
    Bench.add_arguments(parser)
    parser.add_argument("--keep", type=Path, help="a folder for what is slow to compute")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    ARGUMENTS = parser.parse_args()
    for name in ARGUMENTS.parts:
        print(f"\n{name}: {parts[name].__doc__}")
        parts[name]()
