"""Warm-up and frozen batch norm."""

import pytest
from synthetic import differing

from tcpl_plugin.config.settings import OptimizerOptions
from tcpl_plugin.training.trainer import learning_rate


def test_the_rate_rises_in_a_line_to_the_schedule():
    options = OptimizerOptions(lr=2, schedule="constant", warmup=0.4)
    assert [learning_rate(options, step, 10) for step in range(6)] == [0.5, 1, 1.5, 2, 2, 2]
    assert learning_rate(OptimizerOptions(lr=2, warmup=0.4), 5, 10) == pytest.approx(1)


@pytest.mark.parametrize(("asked", "pretrained"), [(False, True), (True, True), (True, False)])
def test_frozen_batch_norm_keeps_pretrained_statistics_while_the_weights_train(trainer_of, asked, pretrained):
    trainer, frozen = trainer_of(freeze_batch_norm=asked, pretrained=pretrained), asked and pretrained
    backbone = trainer.training.classifier.backbone
    before = {name: tensor.clone() for name, tensor in backbone.state_dict().items()}
    for _ in range(2):
        trainer.training.run_callbacks()
        trainer.step()
    changed = differing(before, backbone.state_dict())
    assert {"network.0.weight", "network.1.weight"} <= set(changed)
    assert any("running_" in name for name in changed) != frozen
