"""The loop of the manual, with no `attach`, on tensors in memory."""

import functools

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import tcpl_plugin
from tcpl_plugin.nn import Cdan, HeadOutput, LinearHead


def small_backbone(channels=1):
    layers = []
    for before, after, stride in [(channels, 16, 1), (16, 32, 2), (32, 64, 2)]:
        layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
    backbone = nn.Sequential(*layers)
    backbone.out_features = 64
    return backbone


class TheirClassifier(nn.Module):
    """Knows nothing of us, as tllib's own does not."""

    features_dim = 32

    def __init__(self, classes):
        super().__init__()
        self.backbone, self.head = small_backbone(), LinearHead(64, classes, LinearHead.options_type(width=32))

    def forward(self, images):
        logits, features, _ = self.head(self.backbone(images))
        return (logits, features) if self.training else logits


def classifier_of(kind, classes=10, seed=0, **options):
    torch.manual_seed(seed)
    if kind == "theirs":
        return TheirClassifier(classes)
    return getattr(tcpl_plugin, kind)(small_backbone(), classes, bottleneck_dim=32, finetune=False, **options)


@functools.cache
def digits():
    """A real shift: printed digits, and scikit-learn's handwritten ones. Each is (images, labels)."""
    from tcpl_plugin.data.digits import handwritten_digits, printed_digits

    def tensors(items):
        images, labels = zip(*items, strict=True)
        pixels = np.stack([image.resize((12, 12), Image.Resampling.BILINEAR) for image in images])
        return torch.from_numpy(pixels)[:, None] / 127.5 - 1, torch.tensor(labels)

    return tensors(printed_digits()), tensors(handwritten_digits())


def step_loss(model, labeler, alignment, x_s, labels_s, x_t):
    """`model` may be the classifier within DistributedDataParallel."""
    classifier = getattr(model, "module", model)
    x = torch.cat([x_s if labeler is None else labeler.augment_source(x_s), x_t])
    if hasattr(classifier, "step"):
        y, y_adv, f = model(x, return_features=True)
        transfer_loss = F.cross_entropy(y_adv, y.argmax(1))
    else:
        y, f = model(x)
        transfer_loss = alignment(*map(HeadOutput, y.chunk(2), f.chunk(2))) if alignment else 0
    (y_s, y_t), (f_s, f_t) = y.chunk(2), f.chunk(2)
    loss = F.cross_entropy(y_s, labels_s) + transfer_loss
    if labeler is not None:
        loss = loss + labeler(model, x_t, y_t, f_t, f_s, labels_s)[0]
    return loss + classifier.extra_loss(y_s, f_s, labels_s) if hasattr(classifier, "extra_loss") else loss


def train(model, labeler, source, target, steps, batch=32, after_step=None, seed=0):
    classifier = getattr(model, "module", model)
    cdan = Cdan(classifier.features_dim, 10, Cdan.options_type(hidden=64))
    optimizer = torch.optim.SGD([*model.parameters(), *cdan.parameters()], 0.05, momentum=0.9, weight_decay=1e-3)
    schedule, generator = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps), torch.Generator()
    generator.manual_seed(seed)
    for _ in range(steps):
        rows, others = (torch.randint(len(images), (batch,), generator=generator) for images in (source[0], target))
        optimizer.zero_grad()
        step_loss(model.train(), labeler, cdan, source[0][rows], source[1][rows], target[others]).backward()
        optimizer.step()
        schedule.step()
        if after_step:
            after_step()
    return classifier


@torch.no_grad()
def answers(classifier, images):
    return classifier.eval()(images).argmax(1)


def accuracy(classifier, images, labels):
    return 100 * float((answers(classifier, images) == labels).float().mean())


def one_of_two_ranks(rank, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", (folder / "group").as_uri(), rank=rank, world_size=2)
    source = torch.randn(40, 3, 16, 16, generator=torch.Generator().manual_seed(0)), torch.arange(40) % 10
    for kind in ("PrototypeClassifier", "MemoryBankClassifier"):
        torch.manual_seed(0)
        classifier = getattr(tcpl_plugin, kind)(timm.create_model("test_resnet"), 10, 16)  # whose `fc` is never used
        labeler = tcpl_plugin.ConsistencyPseudoLabeler()
        labeler.interval = 2
        train(torch.nn.parallel.DistributedDataParallel(classifier), labeler, source, source[0], 4, batch=8, seed=rank)
        state = classifier.state_dict() | labeler.state_dict()
        torch.save({key: value for key, value in state.items() if "running_" not in key}, folder / f"{kind}-{rank}.pt")
