# tllib's mdd.py as it runs on Office-31.
head: linear
alignment: mdd
pseudo_labels: off
steps: 20000
batch_size: 32
optimizer: {name: sgd, lr: 0.004, weight_decay: 5.0e-4, schedule: inverse, gamma: 2.0e-4}
preprocessing: tllib
augment: {min_area: 0.08}
linear: {width: 1024, hidden: 1024, dropout: 0.5}
