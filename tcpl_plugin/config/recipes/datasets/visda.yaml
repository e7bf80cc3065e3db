# VisDA-2017, with tllib's schedules and the IDC paper's. Its tables give the mean over classes: `class_accuracy`.
# For the ResNet-50 table, add --backbone resnet50.tv_in1k.
domains: {Synthetic: train, Real: validation}
tasks: [Synthetic:Real]
all: {backbone: resnet101.tv_in1k, augment: {crop: centre}}
source-only: {steps: 10000}
tcpl: {steps: 10000}
dann: {steps: 30000}
cdan: {steps: 30000}
mdd: {steps: 30000}
mcc: {steps: 30000, linear: {width: 256}, optimizer: {lr: 0.002}, mcc: {temperature: 3}}
idc: {steps: 5000, memory: {slots: 8192, neighbours: 64}, optimizer: {lr: 3.0e-4}}
