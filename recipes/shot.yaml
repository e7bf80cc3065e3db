# SHOT (Liang, Hu and Feng, ICML 2020) with its authors' schedule for Office-31: first the source, then the target alone.
head: weight_norm
alignment: shot
pseudo_labels: off  # its own, from centroids, are part of its loss
epochs: 100
source_free_epochs: 15
batch_size: 64
optimizer: {name: sgd, lr: 0.01, weight_decay: 1.0e-3, schedule: inverse, gamma: null}
preprocessing: tllib
augment: {crop: random}
