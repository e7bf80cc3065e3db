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
from tcpl_plugin.nn import MemoryHead, Step
from tcpl_plugin.training.assembly import assemble
from tcpl_plugin.training.task import read_task

MISLABELLED, OFF_TOPIC = 0.2, 0.1
STEPS, SLOTS, NEIGHBOURS = 4000, 176, 4  # the paper's steps and neighbours, and room for every image
OTHER_WAYS = {
    "Squared loss at 1e-4": {"score": "sum", "loss": "squared", "value_lr": 1e-4},
    "Logistic loss at 1e-4 (ours)": {"score": "mean", "loss": "logistic", "value_lr": 1e-4},
}
COLUMNS = ["Accuracy", "Surest tenth", "AUROC, mislabelled", "AUROC, off-topic", "Faulty share of the score"]


class Memories(tcpl_plugin.Loss):
    def __init__(self, features_dim: int, num_classes: int, options: None = None) -> None:
        super().__init__(features_dim, num_classes, options)
        sizes = {"width": features_dim, "slots": SLOTS, "neighbours": NEIGHBOURS}
        self.heads = {
            name: MemoryHead(1, num_classes, MemoryHead.options_type(**sizes, **way))
            for name, way in OTHER_WAYS.items()
        }

    def loss(self, step: Step) -> torch.Tensor:
        for head in self.heads.values():
            head.observe(step)
        return torch.zeros(())


def write_source(file: Path, source: Path, off_topic: Path, seed: int) -> dict[Path, str]:
    """List the source with its faults. Returns each image's kind."""
    chance, images = random.Random(seed), sorted(source.glob("*/*"))
    labels, kinds = {image: image.parent.name for image in images}, dict.fromkeys(images, "sound")
    classes = sorted(set(labels.values()))
    for image in chance.sample(images, round(MISLABELLED * len(images))):
        labels[image], kinds[image] = chance.choice([name for name in classes if name != labels[image]]), "mislabelled"
    for image in chance.sample(sorted(off_topic.glob("*/*")), round(OFF_TOPIC * len(images))):
        labels[image], kinds[image] = chance.choice(classes), "off-topic"
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("path", "label"), *labels.items()])
    return kinds


def measure(source: Path, target: Path, off_topic: Path, seed: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        kind_of = write_source(listed := Path(folder) / "source.csv", source, off_topic, seed)
        settings = {"source": listed, "target": target, "steps": STEPS, "seed": seed, "memory.slots": SLOTS}
        settings |= {"backbone": "resnet18.a1_in1k", "freeze_backbone": True, "alignment": ["dann", "memories"]}
        config = recipes.resolve("idc-paper", settings)
        task = read_task(config)
    trainer = assemble(config, task, torch.device("cpu")).trainer
    training, head = trainer.training, trainer.training.classifier.head
    for _ in range(STEPS):
        trainer.step()
        training.run_callbacks()
    inputs, truth = training.target.clean(torch.arange(len(task.target))), task.target_labels
    kinds, filled = np.array([kind_of[path] for path in task.source.paths])[head.bank.images], head.bank.images >= 0

    def accuracies(scores: torch.Tensor) -> list[float]:
        certainty, answers = scores.max(1)
        right = 100.0 * (answers == truth)[certainty.argsort(descending=True)]
        return [right.mean().item(), right[: len(right) // 10].mean().item()]

    def auroc(kind: str) -> float:
        among = filled.numpy() & np.isin(kinds, ["sound", kind])
        return 100 * roc_auc_score(kinds[among] == "sound", head.bank.values.numpy()[among])

    values = {"Fixed values (SIM)": torch.ones_like(head.bank.values), "IDC": NEIGHBOURS * head.bank.values}
    for name, other in training.method.terms["memories"].heads.items():
        assert torch.equal(other.bank.images[filled], head.bank.images[filled])
        values[name] = other.bank.values / other.bank.first_value
    with torch.no_grad():
        output = head.eval()(inputs)
        rows = {"Linear classifier": accuracies(output.logits.double().softmax(1))}
        for name, learned in values.items():
            head.bank.values.copy_(learned / NEIGHBOURS)
            scores = head.scores(output)
            evidence = head.evidence(inputs, answers := scores.argmax(1))
            terms = (evidence.similarity * evidence.weight).abs()
            faulty = torch.from_numpy(kinds != "sound")[answers[:, None], evidence.units]
            share = 100 * float(terms[faulty].sum() / terms.sum())
            rows[name] = [*accuracies(scores), auroc("mislabelled"), auroc("off-topic"), share]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a folder of class folders")
    parser.add_argument("target", type=Path)
    parser.add_argument("off_topic", type=Path, help="a folder of folders of other images")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    tcpl_plugin.register_loss("memories", Memories)
    folders = (folder.resolve() for folder in (arguments.source, arguments.target, arguments.off_topic))
    rows = measure(*folders, arguments.seed)
    print_table(["", *COLUMNS], ([name, *row, *[""] * (len(COLUMNS) - len(row))] for name, row in rows.items()))
    print_hardware()


if __name__ == "__main__":
    main()
