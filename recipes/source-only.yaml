# No adaptation: a linear head on the source alone, with the schedule of the default recipe.
head: linear
alignment: none
pseudo_labels: off
optimizer: {lr: 3.0e-3, backbone_factor: 0.033, warmup: 0.05}
freeze_batch_norm: on
