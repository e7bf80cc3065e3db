# The schedule that every recipe takes with --freeze-backbone. With the same views, they share one cache.
steps: 600
epochs: null
batch_size: 32
source_view: weak
optimizer: {name: adamw, lr: 3.0e-3, weight_decay: 0.01, schedule: cosine, warmup: 0}
preprocessing: model
augment: {crop: resized, min_area: 0.5}
dann: {ramp_steps: 100}
cdan: {ramp_steps: 100, hidden: 256}
mdd: {ramp_steps: 100}
