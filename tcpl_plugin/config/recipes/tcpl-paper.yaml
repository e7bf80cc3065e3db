# TCPL as its paper describes it. docs/methods.md says how we read what the paper leaves open.
head: prototype
alignment: none
pseudo_labels: on
labeler: committee
calibrate: off
prototype:
  per_class: 10
  max_overlap: 1
  guessed_evidence: on
  pool_sizes: [1, 2, 3]
  grid: 64
  pooling: max
  batch_norm: off
  similarity: dot
  scale: 1
  learn_weights: on
  discrimination_weight: 0.88
  disentangling_weight: 1.0e-4
  teacher: off
  projection_start: 0.48
  projections: epoch
committee: {threshold: 0.97, refreshes: epoch, balanced: off}
tsallis: {weight: 1}
steps: 30000  # 250 epochs of an Office-Home domain
optimizer: {name: sgd, lr: 0.002, weight_decay: 1.0e-3, schedule: staged}
