# tllib's mcc.py as it runs on Office-31.
head: linear
alignment: mcc
pseudo_labels: off
steps: 10000
batch_size: 36
optimizer: {name: sgd, lr: 0.005, weight_decay: 1.0e-3, schedule: inverse, gamma: 1.0e-3}
preprocessing: tllib
augment: {min_area: 0.08}
linear: {width: 1024}
