# TCPL as published (Gao, Ma and Xu, arXiv 2310.08071). docs/methods.md lists what the paper leaves open.
head: prototype
alignment: none
pseudo_labels: on
labeler: committee
calibrate: off
prototype:
  per_class: 10
  channels: 128
  pool_sizes: [1, 2, 3]
  pooling: max
  grid: 64
  similarity: dot
  scale: 0.1  # 1 / per_class
  max_overlap: 1
  learn_weights: on
  discrimination_weight: 0.88
  disentangling_weight: 1.0e-4
  diversity_weight: 0
  projection: nearest
  guessed_evidence: on
  projection_start: 0.48  # epoch 120
  projections: epoch
  box: percentile
committee:
  proposer: model
  augmentation: fixmatch
  source_share: 0
  views: 3
  threshold: 0.97
  prototype: on
  surest_share: 1
  consistency_weight: 0
  contrastive_weight: 0
tsallis: {weight: 1}
epochs: 250
optimizer: {name: sgd, lr: 0.002, weight_decay: 1.0e-3, schedule: staged}  # a tenth every 50 epochs
preprocessing: tllib
