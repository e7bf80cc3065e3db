# Our variant of `idc-paper`: a mean for the sum, and values that say how far the other images support a label.
head: memory
alignment: dann
pseudo_labels: off
dann: {entropy_weights: on}
memory: {slots: 512, neighbours: 4}
calibrate: off  # the paper rejects by the winning score
holdout: 0.05
steps: 4000
batch_size: 36
optimizer: {name: sgd, lr: 1.0e-3, weight_decay: 5.0e-4, nesterov: off, schedule: constant}
preprocessing: tllib
augment: {crop: random}
