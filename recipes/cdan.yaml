# tllib's cdan.py as it runs on Office-31.
head: linear
alignment: cdan
pseudo_labels: off
steps: 20000
batch_size: 32
optimizer: {name: sgd, lr: 0.01, weight_decay: 1.0e-3, schedule: inverse, gamma: 1.0e-3}
preprocessing: tllib
augment: {min_area: 0.08}
