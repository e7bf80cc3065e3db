# The settings of a tcpl run. This file is also a recipe.
format: 1
steps: 200
batch_size: 6
seed: 0
device: cpu
precision: auto
compile: null
source_view: weak
optimizer:
  name: adamw
  lr: 0.003
  backbone_factor: 0.1
  weight_decay: 0.01
  momentum: 0.9
  nesterov: true
  schedule: cosine
  gamma: 0.001
  power: 0.75
source: /tmp/tmpj27cqia1/source
target: /tmp/tmpj27cqia1/target
test: null
dataset: null
data_root: null
skip_bad: false
head: memory
alignment: dann
pseudo_labels: true
backbone: small-cnn
weights: null
pretrained: false
freeze_backbone: true
image_size: 16
crop_fraction: 1.0
holdout: 0.0
image_cache_gib: 4.0
snapshots: 0
report: false
augment:
  crop: resized
  min_area: 0.5
  flip: true
  operations: 2
  cutout: 0.5
committee:
  views: 3
  threshold: 0.3
  confidence: true
  prediction: true
  prototype: true
  refreshes: 2
  balanced: true
  weight: 1.0
tsallis:
  weight: 3.0
  alpha: 1.9
  temperature: 2.5
linear:
  width: 16
  hidden: 0
  dropout: 0.0
prototype:
  width: 16
  hidden: 0
  dropout: 0.0
  per_class: 4
  channels: 16
  pool_sizes:
  - 2
  - 3
  grid: 8
  pooling: average
  batch_norm: true
  similarity: cosine
  scale: 2.0
  learn_weights: false
  discrimination_weight: 0.88
  disentangling_weight: 0.0001
  target_weight: 1.0
  guide: true
  distillation_weight: 2.0
  projection_start: 0.6
  projections: 2
memory:
  width: 16
  hidden: 0
  dropout: 0.0
  slots: 16
  neighbours: 4
  value_lr: 0.0001
dann:
  trade_off: 1.0
  hidden: 16
  ramp_steps: 100
  entropy_weights: false
cdan:
  trade_off: 1.0
  hidden: 16
  ramp_steps: 100
  entropy_weights: false
  randomized: null
  randomized_dim: 1024
mdd:
  trade_off: 1.0
  hidden: 16
  ramp_steps: 100
  margin: 4.0
mcc:
  trade_off: 1.0
  temperature: 2.5
