"""Our whole trainer against the loop of tllib's dann.py, from the same weights and on the same batches."""

import copy
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from tcpl_plugin import PrototypeClassifier, PseudoLabeler, register
from tcpl_plugin.config.settings import flattened
from tcpl_plugin.tllib.launcher import EXAMPLES
from tcpl_plugin.training.trainer import Trainer

pytestmark = pytest.mark.tllib
STEPS = 6


class Files(Dataset):
    def __init__(self, paths, labels, transform):
        self.samples = [(path, 0 if labels is None else int(labels[row])) for row, path in enumerate(paths)]
        self.transform = transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return self.transform(Image.open(path)), label


def copy_state(ours, theirs):
    """Our layers have no bias where a batch norm follows and would cancel it."""
    missing, unexpected = theirs.load_state_dict(ours.state_dict(), strict=False)
    assert unexpected == []
    for name in missing:
        torch.nn.init.zeros_(theirs.get_parameter(name))


@pytest.fixture
def script(checkout, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(checkout)
    monkeypatch.syspath_prepend(checkout / EXAMPLES)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    register()
    return SimpleNamespace(**runpy.run_path(checkout / EXAMPLES / "dann.py"))


def their_domain_loss(script, trainer):
    """A copy of the trainer's."""
    dann, head = trainer.training.method.terms["alignment"], trainer.training.classifier.head
    discriminator = script.DomainDiscriminator(head.features_dim, dann.options.hidden)
    copy_state(dann.adversary.discriminator[:-1], torch.nn.Sequential(*list(discriminator)[:-1]))
    copy_state(dann.adversary.discriminator[-1], discriminator[-1][0])
    domain_loss = script.DomainAdversarialLoss(discriminator)
    domain_loss.grl.iter_num = 2000  # at the start of its ramp, the reversal would count for nothing
    dann.adversary.reversal.steps.fill_(2000)
    return domain_loss


def their_training(script, model, domain_loss, source, target):
    groups = model.get_parameters() + domain_loss.domain_discriminator.get_parameters()
    optimizer = script.SGD(groups, 0.01, momentum=0.9, weight_decay=1e-3, nesterov=True)
    schedule = script.LambdaLR(optimizer, lambda step: 0.01 * (1 + 0.001 * step) ** -0.75)
    arguments = SimpleNamespace(iters_per_epoch=STEPS, trade_off=1, print_freq=STEPS)
    script.train(iter(source), iter(target), model, domain_loss, optimizer, schedule, 0, arguments)


def assert_same_state(ours, theirs):
    for name, value in ours.state_dict().items():
        torch.testing.assert_close(value, theirs.state_dict()[name], atol=2e-4, rtol=1e-3, msg=name)


def test_the_same_batches_give_the_same_weights_and_statistics(script, trainer_of):
    trainer = trainer_of("dann", steps=STEPS, pretrained=True)
    backbone, head = trainer.training.classifier.backbone, trainer.training.classifier.head
    model = script.ImageClassifier(copy.deepcopy(backbone), head.num_classes, head.features_dim)
    pairs = [(head.bottleneck, model.bottleneck), (head.classifier, model.head)]
    for pair in pairs:
        copy_state(*pair)
    domain_loss, source, target = their_domain_loss(script, trainer), [], []
    for _ in range(STEPS):
        batch = trainer.training.batch()
        source_images, target_images = batch.inputs.chunk(2)
        source.append((source_images, batch.known["labels"]))
        target.append((target_images,))
        trainer.step()
    their_training(script, model, domain_loss, source, target)

    discriminator = trainer.training.method.terms["alignment"].adversary.discriminator[:-1]
    body = torch.nn.Sequential(*list(domain_loss.domain_discriminator)[:-1])
    for pair in [*pairs, (backbone, model.backbone), (discriminator, body)]:
        assert_same_state(*pair)


@pytest.mark.parametrize(
    "labeler",
    [{"refreshes": 2}, {"proposer": "model", "prediction": False, "surest_share": 1}],
    ids=["auto", "committee"],
)
def test_so_they_do_with_prototypes_and_pseudo_labels(script, assembled, labeler):
    augment = {"crop": "centre", "flip": False}  # so that a weak view is what the loop's transform gives
    ours = flattened({"head": "prototype", "pseudo_labels": True, "committee": labeler, "augment": augment})
    experiment = assembled("dann", steps=STEPS, pretrained=True, **ours)
    training, transform = experiment.training, experiment.card.preprocessing
    trainer = Trainer(training, experiment.config)
    model = PrototypeClassifier(copy.deepcopy(training.classifier.backbone), 3, bottleneck_dim=16, channels=16)
    model.head.load_state_dict(training.classifier.head.state_dict())
    domain_loss = their_domain_loss(script, trainer)

    source, target = (
        Files(training.source.paths, training.labels, transform),
        Files(training.target.paths, None, transform),
    )
    drawn = [training.sampled(step) for step in range(STEPS)]
    loader = DataLoader(source, batch_sampler=[parts["source"][0].tolist() for parts in drawn])
    batches = model.attach(loader, transform, STEPS, PseudoLabeler(target, seed=0, **labeler, augment=augment))
    their_training(
        script, model, domain_loss, batches, [(training.target.clean(parts["target"][0]),) for parts in drawn]
    )
    model.eval()

    training.run_callbacks()
    for _ in range(STEPS):
        losses = trainer.step()
        training.run_callbacks()
    assert losses["pseudo_label"] > 0
    assert model.head.origin_images.min() >= 0
    assert_same_state(training.classifier.backbone, model.backbone)
    assert_same_state(training.classifier.head, model.head)
