# VisDA-2017, with each method's published schedule. Its tables give the mean over classes: `class_accuracy`.
# TCPL's paper has a column for ResNet-50 too. For that, add --backbone resnet50.tv_in1k.
domains: {Synthetic: train, Real: validation}
tasks: [Synthetic:Real]
all: {backbone: resnet101.tv_in1k, preprocessing: tllib, augment: {crop: centre}}
source-only: &ours {steps: 10000}
nearest-examples: *ours
tcpl: *ours
spl: *ours
label-propagation: *ours
dann: {steps: 30000}
cdan: {steps: 30000}
mdd: {steps: 30000, batch_size: 36}
shot: {epochs: 10, optimizer: {lr: 1.0e-3}}
mcc: {steps: 30000, linear: {width: 256}, optimizer: {lr: 0.002}, mcc: {temperature: 3}}
idc-paper: &idc
  backbone: resnet50.tv_in1k
  augment: {crop: random}
  memory: {slots: 8192, neighbours: 64}
  steps: 5000
  optimizer: {lr: 3.0e-4}
idc: *idc
