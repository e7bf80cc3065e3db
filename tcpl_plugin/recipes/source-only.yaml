# No adaptation: a linear head on the source alone, with the schedule of `tcpl`.
head: linear
alignment: none
pseudo_labels: off
