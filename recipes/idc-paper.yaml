# IDC as published for Office-Home (Zhang, Yao, Qiu and Mei, arXiv 2211.08249). docs/methods.md lists our readings.
head: memory
alignment: dann
pseudo_labels: off
dann: {entropy_weights: on}
memory: {slots: 512, neighbours: 4, score: sum, values: learned, value_lr: 1.0e-5}
calibrate: off  # the paper rejects by the winning score
steps: 4000
batch_size: 36
optimizer: {name: sgd, lr: 1.0e-3, weight_decay: 5.0e-4, nesterov: off, schedule: constant}
preprocessing: tllib
augment: {crop: random}
