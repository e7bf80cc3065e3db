# DomainNet, with tllib's schedules. A run adapts to the target's train list and is scored on its test list too.
domains: {c: clipart, i: infograph, p: painting, q: quickdraw, r: real, s: sketch}
all: {backbone: resnet101.tv_in1k, preprocessing: tllib}
source-only: &ours {steps: 50000}
nearest-examples: *ours
tcpl: *ours
spl: *ours
label-propagation: *ours
dann: {steps: 75000, linear: {width: 1024}}
cdan: {steps: 75000, linear: {width: 1024}, cdan: {randomized: on, randomized_dim: 51200}}
mdd: {steps: 200000, linear: {width: 2048, hidden: 2048}, mdd: {hidden: 2048}}
shot: {epochs: 10}  # as on VisDA: its paper has no DomainNet
mcc: {steps: 75000, batch_size: 32, linear: {width: 2048}, mcc: {temperature: 2, trade_off: 10}}
