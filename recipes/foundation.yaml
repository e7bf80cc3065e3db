# The default method on a frozen SigLIP, which also reads the names of the classes. Each image is encoded once.
head: examples
alignment: none
pseudo_labels: on
backbone: google/siglip-base-patch16-224
freeze_backbone: on
optimizer: {lr: 3.0e-3, backbone_factor: 0.033, warmup: 0.05}
freeze_batch_norm: on
