# Office-31. The baselines' recipes already hold their published schedules for it. TCPL and IDC were not run on it.
domains: {A: amazon, D: dslr, W: webcam}
all: {backbone: resnet50.tv_in1k, preprocessing: tllib}
idc-paper: {memory: {slots: 128}}  # no class has more than 100 images, so further slots would stay empty
