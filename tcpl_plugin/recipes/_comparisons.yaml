# Names that `tcpl compare --methods` takes for several methods at once.
default: [source-only, dann, cdan, mdd, mcc, tcpl, idc]
tcpl-ablations:
  - tcpl
  - tcpl+prototype.pool_sizes=1
  - tcpl+prototype.discrimination_weight=0+prototype.disentangling_weight=0
  - tcpl+prototype.guide=off
  - tcpl+committee.confidence=off
  - tcpl+committee.prediction=off
  - tcpl+committee.prototype=off
  - tcpl+committee.prediction=off+committee.prototype=off
  - tcpl+committee.confidence=off+committee.prototype=off
  - tcpl+committee.confidence=off+committee.prediction=off
  - tcpl+committee.confidence=off+committee.prediction=off+committee.prototype=off
  - tcpl+prototype.per_class=2+prototype.scale=10
  - tcpl+prototype.per_class=20+prototype.scale=1
  - tcpl+committee.threshold=0.8
  - tcpl+committee.threshold=0.99
idc-ablations:
  - idc
  - idc+memory.slots=8
  - idc+memory.slots=32
  - idc+memory.neighbours=1
  - idc+memory.neighbours=16
