# What the shipped recipes held in format 1, where that has changed. Changed defaults are in formats.py.
demo: {committee: {refreshes: 9}, tsallis: {weight: 0.5}, prototype: {per_class: 5, scale: 4}}
tcpl: {optimizer: {lr: 1.0e-3, backbone_factor: 0.1, warmup: 0}, freeze_batch_norm: off}
source-only: {optimizer: {lr: 1.0e-3, backbone_factor: 0.1, warmup: 0}, freeze_batch_norm: off}
# Recipes and keys that format 1 lacked.
later: [tcpl-balanced, foundation, labeler, pseudo_label_view, unknown, calibrate, labels, from_run, tensorboard, tune,
  freeze_batch_norm, optimizer.warmup, optimizer.clip_norm, optimizer.layer_decay, lora.rank,
  pooled_output, class_names, text, prototype.max_overlap, prototype.guessed_evidence]
