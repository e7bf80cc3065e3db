# The labels of label propagation, taught to the head of `source-only`.
head: linear
alignment: none
pseudo_labels: on
labeler: propagation
optimizer: {lr: 3.0e-3, backbone_factor: 0.033, warmup: 0.05}
freeze_batch_norm: on
