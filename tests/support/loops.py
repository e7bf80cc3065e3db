"""A hand-written loop around a drop-in classifier."""

from pathlib import Path

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import tcpl_plugin
from tcpl_plugin.backbones import create_backbone
from tcpl_plugin.utils.sampling import batch_at

TRANSFORM = transforms.Compose(
    [transforms.Resize((16, 16)), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)]
)
AUTO = {"refreshes": 1}
COMMITTEE = {"labeler": "committee", "refreshes": 1, "threshold": 0.3}


def build(kind, seed=0, backbone=None, **options):
    torch.manual_seed(seed)
    return getattr(tcpl_plugin, kind)(backbone or create_backbone("small-cnn", 16), 3, bottleneck_dim=12, **options)


class Loop:
    """Its batches depend only on the step, and its optimizer has no state, so it can resume from step `first`."""

    def __init__(self, classifier, source, target, steps=4, transform=TRANSFORM, labeler=None, first=0, **settings):
        source, target = (ImageFolder(data, transform) if isinstance(data, Path) else data for data in (source, target))
        order = [batch_at(step, 8, len(source), 0, "loop").tolist() for step in range(first, 2 * steps)]
        labeler = labeler and tcpl_plugin.PseudoLabeler(target, **labeler)
        loader, settings = DataLoader(source, batch_sampler=order), {"report": False} | settings
        self.batches = classifier.attach(loader, transform, steps, labeler, **settings)
        self.classifier, self.steps, self.done = classifier, steps, first
        self.target_images = torch.stack([item[0] if isinstance(item, tuple) else item for item in target])
        self.optimizer = torch.optim.SGD(classifier.get_parameters(0.1))

    def loss(self):
        images, labels = next(self.batches)
        shown = self.target_images[batch_at(self.done, 8, len(self.target_images), 0, "loop")]
        self.done += 1
        return F.cross_entropy(self.classifier.train()(torch.cat([images, shown]))[0][:8], labels)

    def run(self, steps=None):
        for _ in range(steps or self.steps):
            self.optimizer.zero_grad()
            self.loss().backward()
            self.optimizer.step()
        return self

    def gradients(self):
        return {name: parameter.grad for name, parameter in self.classifier.named_parameters()}

    def scores(self):
        with torch.no_grad():
            return self.classifier.eval()(self.target_images)


class Plain(tcpl_plugin.Head):
    """The reference's example, which has no `width`."""

    def __init__(self, in_features, num_classes, options=None):
        super().__init__(in_features, num_classes, options)
        self.layer = torch.nn.Linear(in_features, num_classes)

    def forward(self, encoded):
        pooled = tcpl_plugin.nn.Features.of(encoded).pooled
        return tcpl_plugin.nn.HeadOutput(self.layer(pooled), pooled)


def all_last(source_features, source_labels, target_features):
    return source_labels.max().expand(len(target_features))


def register_own_parts():
    tcpl_plugin.register_head("plain", Plain)
    tcpl_plugin.register_labeler("all-last", all_last)
