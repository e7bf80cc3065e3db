# The settings of a tcpl run. This file is also a recipe.
format: 4
steps: 200
epochs: null
source_free_epochs: 0.0
batch_size: 6
seed: 0
device: cpu
precision: auto
compile: null
source_view: weak
freeze_batch_norm: true
optimizer:
  name: adamw
  lr: 0.003
  backbone_factor: 0.033
  weight_decay: 0.01
  momentum: 0.9
  nesterov: true
  schedule: cosine
  gamma: 0.001
  power: 0.75
  warmup: 0.0
source: /tmp/tmpt57y72gc/source
target: /tmp/tmpt57y72gc/target
labels: null
from_run: null
test: null
dataset: null
data_root: null
skip_bad: false
path_column: null
label_column: null
class_level: null
pixel_range: null
target_pixel_range: null
head: memory
alignment: none
pseudo_labels: true
labeler: auto
class_shares: unknown
pseudo_label_view: auto
unknown: false
calibrate: true
backbone: small-cnn
weights: null
pretrained: false
pooled_output: true
text: true
class_names: null
freeze_backbone: true
tune: null
preprocessing: model
image_size: 16
crop_fraction: 1.0
holdout: 0.0
image_cache_gib: 4.0
report: false
augment:
  crop: resized
  min_area: 0.5
  max_area: 1.0
  aspect:
  - 0.75
  - 1.3333333333333333
  flip: true
  operations: 2
  cutout: 0.5
lora:
  rank: 16
committee:
  proposer: clustering
  surest_share: 0.5
  augmentation: distort
  source_share: 0.5
  views: 1
  threshold: 0.0
  confidence: true
  prediction: true
  prototype: false
  refreshes: 2
  balanced: false
  weight: null
  consistency_weight: 1.0
  contrastive_weight: 0.5
tsallis:
  weight: null
  alpha: 1.9
  temperature: 2.5
examples:
  width: 256
  backbone_share: 0.5
  per_class: null
linear:
  width: 16
  hidden: 0
  dropout: 0.0
prototype:
  per_class: 3
  channels: 16
  pool_sizes:
  - 2
  - 3
  max_overlap: 0.25
  grid: 8
  pooling: average
  batch_norm: true
  similarity: cosine
  scale: 3.5
  learn_weights: false
  discrimination_weight: 0.0
  disentangling_weight: 0.0001
  diversity_weight: 5.0
  target_weight: 1.0
  guessed_evidence: false
  projection: distinct
  projection_start: 0.8
  projections: 1
  box: window
memory:
  width: 16
  hidden: 0
  dropout: 0.0
  slots: 16
  neighbours: 3
  score: mean
  values: support
  value_lr: 1.0e-05
weight_norm:
  width: 256
  hidden: 0
  dropout: 0.0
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
shot:
  trade_off: 1.0
  label_weight: 0.3
