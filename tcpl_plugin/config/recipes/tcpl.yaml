# The default. Every other setting keeps the default that `tcpl train --help` shows.
head: prototype
alignment: none
pseudo_labels: on
optimizer: {lr: 3.0e-3, backbone_factor: 0.033, warmup: 0.05}
freeze_batch_norm: on
