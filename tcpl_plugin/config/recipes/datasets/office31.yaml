# Office-31. The shipped recipes already hold tllib's schedules for it.
domains: {A: amazon, D: dslr, W: webcam}
all: {backbone: resnet50.tv_in1k}
