# MDD with IDC's memory bank and the consistency pseudo-labeler, on the schedule of tllib's mdd.py.
head: memory
alignment: mdd
pseudo_labels: on
steps: 20000
batch_size: 32
optimizer: {name: sgd, lr: 0.004, weight_decay: 5.0e-4, schedule: inverse, gamma: 2.0e-4}
preprocessing: tllib
augment: {min_area: 0.08}
memory: {width: 1024, hidden: 1024, dropout: 0.5}
