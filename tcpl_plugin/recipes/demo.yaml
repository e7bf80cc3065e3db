# Digits with a small network trained from scratch: what `tcpl demo` runs.
backbone: small-cnn
pretrained: off
image_size: 28
crop_fraction: 1
steps: 900
optimizer: {lr: 3.0e-3}
augment: {flip: off, min_area: 0.4, cutout: 0.3}
prototype: {per_class: 5, channels: 64, scale: 4}
