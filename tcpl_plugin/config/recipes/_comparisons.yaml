# Names that `tcpl compare --methods` takes for several methods at once.
default: [source-only, dann, cdan, mdd, mcc, tcpl, idc]
tcpl-ablations:  # of the paper's parts, so of the recipe that has its committee
  - tcpl-balanced
  - tcpl-balanced+prototype.pool_sizes=1
  - tcpl-balanced+prototype.discrimination_weight=0+prototype.disentangling_weight=0
  - tcpl-balanced+prototype.teacher=off
  - tcpl-balanced+committee.confidence=off
  - tcpl-balanced+committee.prediction=off
  - tcpl-balanced+committee.prototype=off
  - tcpl-balanced+committee.prediction=off+committee.prototype=off
  - tcpl-balanced+committee.confidence=off+committee.prototype=off
  - tcpl-balanced+committee.confidence=off+committee.prediction=off
  - tcpl-balanced+committee.confidence=off+committee.prediction=off+committee.prototype=off
  - tcpl-balanced+prototype.per_class=2+prototype.scale=10
  - tcpl-balanced+prototype.per_class=20+prototype.scale=1
  - tcpl-balanced+committee.threshold=0.8
  - tcpl-balanced+committee.threshold=0.99
idc-ablations:
  - idc
  - idc+memory.slots=8
  - idc+memory.slots=32
  - idc+memory.neighbours=1
  - idc+memory.neighbours=16
