# Office-Home, with tllib's schedules. `idc` and `tcpl-paper` already hold their papers' settings for it.
domains: {Ar: Art, Cl: Clipart, Pr: Product, Rw: Real_World}
all: {backbone: resnet50.tv_in1k}
source-only: {steps: 6000}
tcpl: {steps: 6000}
dann: {steps: 30000}
cdan: {steps: 30000}
mdd: {steps: 30000, linear: {width: 2048, hidden: 2048}, mdd: {hidden: 2048}}
mcc: {steps: 30000, linear: {width: 2048}}
