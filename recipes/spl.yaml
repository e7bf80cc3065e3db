# The labels of selective pseudo-labelling (Wang and Breckon, AAAI 2020), taught to the head of `source-only`.
head: linear
alignment: none
pseudo_labels: on
labeler: spl
optimizer: {lr: 3.0e-3, backbone_factor: 0.033, warmup: 0.05}
freeze_batch_norm: on
