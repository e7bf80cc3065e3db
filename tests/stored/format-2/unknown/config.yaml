# The settings of a tcpl run. This file is also a recipe.
format: 2
steps: 60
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
  clip_norm: 0.0
  layer_decay: 1.0
source: /tmp/tmpmdtcx4ao/source
target: /tmp/tmpmdtcx4ao/target
labels: null
from_run: null
test: null
dataset: null
data_root: null
skip_bad: false
path_column: null
label_column: null
pixel_range: null
target_pixel_range: null
head: prototype
alignment: none
pseudo_labels: true
labeler: consensus
pseudo_label_view: auto
unknown: true
calibrate: true
backbone: small-cnn
weights: null
pretrained: false
pooled_output: true
text: true
class_names: null
freeze_backbone: true
tune: null
image_size: 16
crop_fraction: 1.0
holdout: 0.0
image_cache_gib: 4.0
snapshots: 0
report: false
tensorboard: false
augment:
  crop: resized
  min_area: 0.5
  flip: true
  operations: 2
  cutout: 0.5
lora:
  rank: 16
committee:
  views: 3
  threshold: 0.97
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
  scale: 7.0
  learn_weights: false
  discrimination_weight: 0.88
  disentangling_weight: 0.0001
  target_weight: 1.0
  guessed_evidence: false
  teacher: true
  distillation_weight: 2.0
  projection_start: 0.6
  projections: 2
memory:
  width: 16
  hidden: 0
  dropout: 0.0
  slots: 16
  neighbours: 3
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
