"""A stand-in for tllib, written for the tests: only the names that the launcher patches, with the same contract."""

import os
import sys
from pathlib import Path
from types import ModuleType

import torch
from torch import nn
from torchvision.datasets.folder import default_loader


def _module(name, *members, **others):
    module = sys.modules[f"tllib.{name}"] = ModuleType(f"tllib.{name}")
    for member in members:
        member.__module__ = module.__name__
    vars(module).update({member.__name__: member for member in members} | others)
    parent, _, leaf = module.__name__.rpartition(".")
    setattr(sys.modules[parent], leaf, module)


class ForeverDataIterator:
    def __init__(self, data_loader, device=None):
        self.data_loader, self._batches = data_loader, iter(())

    def __next__(self):
        if (batch := next(self._batches, None)) is None:
            self._batches = iter(self.data_loader)
            return next(self._batches)
        return batch


class TextLogger:
    def __init__(self, filename, stream=None):
        self.flush = stream.flush

    flush = None


class CompleteLogger:
    def __init__(self, root, phase):
        self.phase, self.checkpoint_directory = phase, os.path.join(root, "checkpoints")
        os.makedirs(self.checkpoint_directory, exist_ok=True)

    def get_checkpoint_path(self, name):
        return os.path.join(self.checkpoint_directory, f"{name}.pth")


class Lists(torch.utils.data.Dataset):
    """ROOT/TASK.txt has a path and a number on each line. Its names of the classes are its own, as tllib's are."""

    classes = ("Drill", "Computer", "Bottle", "Chair")

    def __init__(self, root, task, download=False, transform=None):
        self.data_list_file, self.transform, self.loader = Path(root, f"{task}.txt"), transform, default_loader
        rows = (line.rsplit(" ", 1) for line in self.data_list_file.read_text(encoding="utf-8").splitlines())
        self.samples = [(os.path.join(root, path), int(label)) for path, label in rows]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.transform(self.loader(self.samples[index][0])), self.samples[index][1]


class GreyLists(Lists):
    def __getitem__(self, index):
        return self.transform(self.loader(self.samples[index][0]).convert("L")), self.samples[index][1]


def lenet(pretrained=False):
    layers = [nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(20, 50, 5), nn.Dropout2d(), nn.MaxPool2d(2)]
    network = nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Dropout())
    network.out_features = 500
    return network


class ImageClassifier(nn.Module):
    def __init__(self, backbone, num_classes, bottleneck_dim=256, pool_layer=None, finetune=True):
        super().__init__()
        self.backbone, self.features_dim = backbone, bottleneck_dim
        self.pool_layer = pool_layer or nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.bottleneck = nn.Linear(backbone.out_features, bottleneck_dim)
        self.head = nn.Linear(bottleneck_dim, num_classes)

    def forward(self, images):
        features = self.bottleneck(self.pool_layer(self.backbone(images))).relu()
        return (self.head(features), features) if self.training else self.head(features)

    def get_parameters(self):
        return [{"params": self.parameters(), "lr": 1.0}]


class DomainAdversarialLoss(nn.Module):
    """Its count of steps is a plain attribute, which no state_dict holds."""

    def __init__(self, width):
        super().__init__()
        self.discriminator, self.iter_num = nn.Sequential(nn.Linear(width, 1), nn.Sigmoid()), 0

    def forward(self, source, target):
        self.iter_num += 1
        features = torch.cat([source, target])
        guesses = self.discriminator(features.detach() + self.iter_num / 100 * (features.detach() - features))[:, 0]
        return nn.functional.binary_cross_entropy(guesses, (torch.arange(len(guesses)) < len(source)).float())


for package in ("utils", "vision", "alignment"):
    _module(package)
_module("utils.analysis", collect_feature=None)
_module("utils.data", ForeverDataIterator)
_module("utils.logger", TextLogger, CompleteLogger)
_BENCHMARKS = {
    name: type(name, (), {"parse_data_file": None}) for name in ("Office31", "OfficeHome", "VisDA2017", "DomainNet")
}
_module("vision.datasets", Lists, GreyLists, **_BENCHMARKS)
_module("vision.datasets._util")
_module("vision.models", lenet)
_module("alignment.dann", ImageClassifier, DomainAdversarialLoss)
_module("alignment.cdan")
_module("alignment.mdd")
