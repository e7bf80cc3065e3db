# The default: each answer rests on the three labelled images that it most resembles, and our labeler adapts it.
head: examples
alignment: none
pseudo_labels: on
optimizer: {lr: 3.0e-3, backbone_factor: 0.033, warmup: 0.05}
freeze_batch_norm: on
