# CDAN with prototypes and the pseudo-labeler, on digits with a small network trained from scratch: what `tcpl demo` runs.
head: prototype
alignment: cdan
cdan: {hidden: 256, ramp_steps: 300}
backbone: small-cnn
pretrained: off
image_size: 20
crop_fraction: 1
steps: 500
source_view: strong  # on weak views alone, the plain CDAN gives nearly every target digit the same answer
optimizer: {lr: 3.0e-3}
augment: {flip: off, min_area: 0.4, cutout: 0.3}
