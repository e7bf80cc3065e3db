"""Warm-up, clipping, layer decay and frozen batch norm."""

import pytest
import torch
from pretend_gpu import pretend_gpu
from synthetic import StopAt, differing

from tcpl_plugin.backbones import create_backbone
from tcpl_plugin.config.training import OptimizerOptions
from tcpl_plugin.training.optimizers import backbone_groups, learning_rate

ALL_ON = {"optimizer.warmup": 0.5, "optimizer.clip_norm": 0.1, "optimizer.layer_decay": 0.8, "freeze_batch_norm": True}


def factors(backbone, layer_decay):
    groups = backbone_groups(backbone, 0.1, layer_decay)
    by_weight = {weight: group["factor"] for group in groups for weight in group["params"]}
    return {name: by_weight[weight] for name, weight in backbone.network.named_parameters()}


def test_the_rate_rises_in_a_line_to_the_schedule():
    options = OptimizerOptions(lr=2, schedule="constant", warmup=0.4)
    assert [learning_rate(options, step, 10) for step in range(6)] == [0.5, 1, 1.5, 2, 2, 2]
    assert learning_rate(OptimizerOptions(lr=2, warmup=0.4), 5, 10) == pytest.approx(1)


def test_earlier_layers_learn_more_slowly():
    found = factors(create_backbone("test_vit", 32, pretrained=False), 0.5)  # a stem and six blocks
    assert found["norm.weight"] == found["blocks.5.attn.qkv.weight"] == 0.1
    assert found["blocks.4.attn.qkv.weight"] == found["blocks.4.norm1.bias"] == 0.05
    assert found["pos_embed"] == 0.1 / 2**6
    found = factors(create_backbone("small-cnn", 16, pretrained=False), 0.5)
    assert [found[f"{layer}.weight"] for layer in (13, 12, 10)] == [0.1, 0.05, 0.025]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_gradient_is_clipped_at_its_true_size(assembled, precision):
    def norm(limit):
        trainer = assembled("source-only", precision=precision, **{"optimizer.clip_norm": limit}).trainer
        trainer.scaler = torch.amp.GradScaler("cpu", init_scale=8, enabled=trainer.scaler.is_enabled())
        trainer.step()
        return torch.nn.utils.get_total_norm([weight.grad for weight in trainer.training.method.parameters()])

    assert norm(0) > 0.1
    assert norm(0.01) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(("asked", "pretrained"), [(False, True), (True, True), (True, False)])
def test_frozen_batch_norm_keeps_pretrained_statistics_while_the_weights_train(assembled, asked, pretrained):
    trainer, frozen = assembled(freeze_batch_norm=asked, pretrained=pretrained).trainer, asked and pretrained
    backbone = trainer.training.classifier.backbone
    before = {name: tensor.clone() for name, tensor in backbone.state_dict().items()}
    for _ in range(2):
        trainer.training.run_callbacks()
        trainer.step()
    changed = differing(before, backbone.state_dict())
    assert {"network.0.weight", "network.1.weight"} <= set(changed)
    assert any("running_" in name for name in changed) != frozen


def test_resuming_with_them_all_is_exact(train, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, callbacks=[StopAt(3)], **ALL_ON)
    assert differing(train(tmp_path, resume=True, **ALL_ON), train(**ALL_ON)) == []


@pytest.mark.parametrize("frozen", [False, True])
def test_a_step_with_them_all_never_waits_for_the_device(assembled, frozen):
    with pretend_gpu() as waits:
        trainer = assembled(device="cuda:0", precision="fp16", freeze_backbone=frozen, **ALL_ON).trainer
        trainer.step()
        waits.clear()
        trainer.step()
        assert waits == {}
