"""Our whole DANN trainer against the loop of tllib's dann.py, from the same weights and on the same batches."""

import copy
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch

from tcpl_plugin import register
from tcpl_plugin.host.launcher import EXAMPLES

pytestmark = pytest.mark.tllib
STEPS = 6


def copy_state(ours, theirs):
    """Our layers have no bias where a batch norm follows and would cancel it."""
    missing, unexpected = theirs.load_state_dict(ours.state_dict(), strict=False)
    assert unexpected == []
    for name in missing:
        torch.nn.init.zeros_(theirs.get_parameter(name))


def test_the_same_batches_give_the_same_weights_and_statistics(checkout, assembled, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(checkout)
    monkeypatch.syspath_prepend(checkout / EXAMPLES)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    register()
    script = SimpleNamespace(**runpy.run_path(checkout / EXAMPLES / "dann.py"))
    trainer = assembled("dann", steps=STEPS, pretrained=True).trainer
    backbone, head = trainer.training.method.classifier.backbone, trainer.training.method.classifier.head
    dann = trainer.training.method.terms["alignment"]
    adversary, hidden = dann.adversary, dann.options.hidden

    model = script.ImageClassifier(copy.deepcopy(backbone), head.num_classes, head.features_dim)
    discriminator = script.DomainDiscriminator(head.features_dim, hidden)
    pairs = [(head.bottleneck, model.bottleneck), (head.classifier, model.head)]
    copy_state(adversary.discriminator[:-1], discriminator_body := torch.nn.Sequential(*list(discriminator)[:-1]))
    for pair in [*pairs, (adversary.discriminator[-1], discriminator[-1][0])]:
        copy_state(*pair)
    domain_loss = script.DomainAdversarialLoss(discriminator)
    domain_loss.grl.iter_num = 2000  # at the start of its ramp, the reversal would count for nothing
    adversary.reversal.steps.fill_(2000)

    source, target = [], []
    for _ in range(STEPS):
        batch = trainer.training.batch()
        source_images, target_images = batch.inputs.chunk(2)
        source.append((source_images, batch.known["labels"]))
        target.append((target_images,))
        trainer.step()
    groups = model.get_parameters() + discriminator.get_parameters()
    optimizer = script.SGD(groups, 0.01, momentum=0.9, weight_decay=1e-3, nesterov=True)
    schedule = script.LambdaLR(optimizer, lambda step: 0.01 * (1 + 0.001 * step) ** -0.75)
    arguments = SimpleNamespace(iters_per_epoch=STEPS, trade_off=1, print_freq=STEPS)
    script.train(iter(source), iter(target), model, domain_loss, optimizer, schedule, 0, arguments)

    for ours, theirs in [*pairs, (backbone, model.backbone), (adversary.discriminator[:-1], discriminator_body)]:
        for name, value in ours.state_dict().items():
            torch.testing.assert_close(value, theirs.state_dict()[name], atol=2e-4, rtol=1e-3)
