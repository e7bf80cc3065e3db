# Office-Home, with tllib's schedules and SHOT's. `tcpl-paper` and `idc-paper` already hold their papers' for it.
domains: {Ar: Art, Cl: Clipart, Pr: Product, Rw: Real_World}
all: {backbone: resnet50.tv_in1k, preprocessing: tllib}
source-only: &ours {steps: 6000}
nearest-examples: *ours
tcpl: *ours
spl: *ours
label-propagation: *ours
dann: {steps: 30000}
cdan: {steps: 30000}
mdd: {steps: 30000, linear: {width: 2048, hidden: 2048}, mdd: {hidden: 2048}}
shot: {epochs: 50}
mcc: {steps: 30000, linear: {width: 2048}}
