"""What IDC's learned values do for a source with mislabelled and off-topic images, on a frozen backbone.

The values never reach the features. So one training of `idc-paper` serves every kind of value.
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

from tcpl_plugin.config import recipes
from tcpl_plugin.nn import MemoryHead
from tcpl_plugin.training.assembly import assemble
from tcpl_plugin.training.passes import project_head
from tcpl_plugin.training.task import read_task
from tcpl_plugin.training.trainer import Trainer

MISLABELLED, OFF_TOPIC = 0.2, 0.1
STEPS, SLOTS, NEIGHBOURS = 4000, 176, 4  # the paper's steps and neighbours, and room for every image
COLUMNS = ["Accuracy", "Surest tenth", "AUROC, mislabelled", "AUROC, off-topic", "Faulty share of the score"]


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


def measure(source: Path, target: Path, off_topic: Path, seed: int, pixels: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        kind_of = write_source(listed := Path(folder) / "source.csv", source, off_topic, seed)
        settings = {"source": listed, "target": target, "steps": STEPS, "seed": seed, "memory.slots": SLOTS}
        settings |= {"backbone": "resnet18.a1_in1k", "freeze_backbone": True, "image_size": pixels}
        config = recipes.resolve("idc-paper", settings)
        task = read_task(config)
    trainer = Trainer(assemble(config, task, torch.device("cpu")).training, config)
    training, head = trainer.training, trainer.training.classifier.head
    for _ in range(STEPS):
        trainer.step()
        training.run_callbacks()
    inputs, truth = training.target.clean(torch.arange(len(task.target))), task.target_labels
    kinds = np.array([kind_of[path] for path in task.source.paths])

    def accuracies(scores: torch.Tensor) -> list[float]:
        certainty, answers = scores.max(1)
        right = 100.0 * (answers == truth)[certainty.argsort(descending=True)]
        return [right.mean().item(), right[: len(right) // 10].mean().item()]

    @torch.no_grad()
    def row(memory: MemoryHead) -> list[float]:
        held, values = memory.bank.images, memory.bank.values.numpy()
        kind_of_slot, scores = np.where(held >= 0, kinds[held], ""), memory.eval().scores(memory(inputs))
        aurocs = []
        for kind in ("mislabelled", "off-topic"):
            among = np.isin(kind_of_slot, ["sound", kind])
            aurocs.append(100 * roc_auc_score(kind_of_slot[among] == "sound", values[among]))
        evidence = memory.evidence(inputs, answers := scores.argmax(1))
        terms = evidence.contributions.abs()
        faulty = torch.from_numpy(kind_of_slot != "sound")[answers[:, None], evidence.units]
        return [*accuracies(scores), *aurocs, 100 * float(terms[faulty].sum() / terms.sum())]

    with torch.no_grad():
        rows = {"Linear classifier": accuracies(head.eval()(inputs).logits.double().softmax(1))}
    rows["Learned, as published"] = row(head)
    head.bank.values.fill_(head.bank.first_value)
    rows["Fixed (SIM)"] = row(head)
    ours = MemoryHead(head.bottleneck[0].in_features, head.num_classes, MemoryHead.options_type(neighbours=NEIGHBOURS))
    ours.load_state_dict(head.state_dict())
    training.classifier.head = ours
    project_head(training)
    return rows | {"By support, our default": row(ours)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="a folder of class folders")
    parser.add_argument("target", type=Path)
    parser.add_argument("off_topic", type=Path, help="a folder of folders of other images")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pixels", type=int, default=224)
    arguments = parser.parse_args()
    folders = (folder.resolve() for folder in (arguments.source, arguments.target, arguments.off_topic))
    rows = measure(*folders, arguments.seed, arguments.pixels)
    print_table(["", *COLUMNS], ([name, *row, *[""] * (len(COLUMNS) - len(row))] for name, row in rows.items()))
    print_hardware()


if __name__ == "__main__":
    main()
