# DANN with TCPL's prototype head and the consistency pseudo-labeler, on the schedule of tllib's dann.py.
head: prototype
alignment: dann
pseudo_labels: on
steps: 20000
batch_size: 32
optimizer: {name: sgd, lr: 0.01, weight_decay: 1.0e-3, schedule: inverse, gamma: 1.0e-3}
preprocessing: tllib
augment: {min_area: 0.08}
