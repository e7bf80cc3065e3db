# TCPL's prototype head, adapted by our labeler. The paper's whole method is tcpl-paper.
head: prototype
alignment: none
pseudo_labels: on
optimizer: {lr: 3.0e-3, backbone_factor: 0.033, warmup: 0.05}
freeze_batch_norm: on
