"""What IDC's learned values do for a source with mislabelled and off-topic images, on a frozen backbone.

The values never reach the features. So one training of `idc-paper` serves every way of learning them: each way has a
memory of its own, which sees the same steps, and whose values are then put into the trained head.
"""

import argparse
import csv
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import print_hardware, print_table
from sklearn.metrics import roc_auc_score

import tcpl_plugin
from tcpl_plugin.config import recipes
from tcpl_plugin.evaluation.accuracy import rejection_curve
from tcpl_plugin.nn import MemoryHead, Step
from tcpl_plugin.training.assembly import assemble
from tcpl_plugin.training.task import read_task

MISLABELLED, OFF_TOPIC = 0.2, 0.1
SLOTS, NEIGHBOURS = 160, 4  # room for every image
WAYS = {
    "Fixed values (SIM)": {"score": "sum", "value_lr": 0},
    "IDC: squared, 1e-5": {"score": "sum", "loss": "squared", "value_lr": 1e-5},
    "Squared, 1e-4": {"score": "sum", "loss": "squared", "value_lr": 1e-4},
    "Logistic, 1e-4 (ours)": {"score": "mean", "loss": "logistic", "value_lr": 1e-4},
}
COLUMNS = ["Accuracy", "Surest tenth", "AUROC, mislabelled", "AUROC, off-topic", "Faulty share of the score"]


class Memories(tcpl_plugin.Loss):
    def __init__(self, features_dim: int, num_classes: int, options: None = None) -> None:
        super().__init__(features_dim, num_classes, options)
        sizes = {"width": features_dim, "slots": SLOTS, "neighbours": NEIGHBOURS}
        self.heads = [MemoryHead(1, num_classes, MemoryHead.options_type(**sizes, **way)) for way in WAYS.values()]

    def loss(self, step: Step) -> torch.Tensor:
        for head in self.heads:
            head.observe(step)
        return torch.zeros(())


def write_source(file: Path, source: Path, off_topic: Path | None, seed: int) -> dict[Path, str]:
    """List the source, with faults if there is a folder of off-topic images. Returns each image's kind."""
    chance, images = random.Random(seed), sorted(source.glob("*/*"))
    labels, kinds = {image: image.parent.name for image in images}, dict.fromkeys(images, "sound")
    classes = sorted(set(labels.values()))
    if off_topic is not None:
        for image in chance.sample(images, round(MISLABELLED * len(images))):
            labels[image] = chance.choice([name for name in classes if name != labels[image]])
            kinds[image] = "mislabelled"
        for image in chance.sample(sorted(off_topic.glob("*/*")), round(OFF_TOPIC * len(images))):
            labels[image], kinds[image] = chance.choice(classes), "off-topic"
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("path", "label"), *labels.items()])
    return kinds


def measure(source: Path, target: Path, off_topic: Path | None, steps: int, seed: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        kind_of = write_source(listed := Path(folder) / "source.csv", source, off_topic, seed)
        settings = {"source": listed, "target": target, "steps": steps, "seed": seed, "memory.slots": SLOTS}
        settings |= {"backbone": "resnet18.a1_in1k", "freeze_backbone": True, "alignment": ["dann", "memories"]}
        config = recipes.resolve("idc-paper", settings)
        task = read_task(config)
    trainer = assemble(config, task, torch.device("cpu")).trainer
    training, head = trainer.training, trainer.training.classifier.head
    for _ in range(steps):
        trainer.step()
        training.run_callbacks()
    inputs, truth = training.target.clean(torch.arange(len(task.target))), task.target_labels
    kinds, filled = np.array([kind_of[path] for path in task.source.paths])[head.bank.images], head.bank.images >= 0

    def accuracies(scores: torch.Tensor) -> list[float]:
        certainty, answers = scores.max(1)
        curve = rejection_curve((answers == truth).numpy(), certainty.numpy())
        return [curve["accuracy"][curve["rates"].index(rate)] for rate in (0, 0.9)]

    def auroc(kind: str) -> float:
        among = filled.numpy() & np.isin(kinds, ["sound", kind])
        return 100 * roc_auc_score(kinds[among] == "sound", head.bank.values.numpy()[among])

    with torch.no_grad():
        output = head.eval()(inputs)
        rows = {"Linear classifier": accuracies(output.logits.double().softmax(1))}
        for name, other in zip(WAYS, training.method.terms["memories"].heads, strict=True):
            assert torch.equal(other.bank.images[filled], head.bank.images[filled])
            head.bank.values.copy_(other.bank.values / other.bank.first_value / NEIGHBOURS)
            rows[name] = accuracies(scores := head.scores(output))
            if off_topic is not None:
                evidence = head.evidence(inputs, answers := scores.argmax(1))
                terms = (evidence.similarity * evidence.weight).abs()
                faulty = torch.from_numpy(kinds != "sound")[answers[:, None], evidence.units]
                rows[name] += [auroc("mislabelled"), auroc("off-topic"), 100 * float(terms[faulty].sum() / terms.sum())]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds office31 and pacs")
    parser.add_argument("--tasks", nargs="+", default=["amazon:webcam", "webcam:amazon"], metavar="SOURCE:TARGET")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments = parser.parse_args()
    data = arguments.data.resolve()
    pairs = [[data / "office31" / name for name in task.split(":")] for task in arguments.tasks]
    tcpl_plugin.register_loss("memories", Memories)
    for off_topic, steps in [(None, 600), (data / "pacs" / "art", 600), (data / "pacs" / "art", 4000)]:
        runs = [measure(*pair, off_topic, steps, seed) for pair in pairs for seed in arguments.seeds]
        means = [[name, *np.mean([run[name] for run in runs], 0).tolist()] for name in runs[0]]
        header = [f"{'Faulty' if off_topic else 'Sound'} source, {steps} steps", *COLUMNS[: len(means[-1]) - 1]]
        print_table(header, [row + [""] * (len(header) - len(row)) for row in means])
    print_hardware()


if __name__ == "__main__":
    main()
