# For `tcpl compare --methods`: names that stand for several methods, and what tables call each part of a method.
groups:
  default: [source-only, dann, cdan, mdd, mcc, shot, spl, label-propagation, tcpl-paper, idc-paper, nearest-examples]
  # These join `default` where the backbone reads text, so that our rows have rivals with class names and without.
  class-names:
    - label-propagation+text=off
    - nearest-examples+text=off
    - zero-shot
    - source-only+pl+labeler=source-only
  # In an ablation, each row differs from the next in one setting.
  tcpl-ablations:
    - tcpl-paper+prototype.pool_sizes=1+prototype.discrimination_weight=0
    - tcpl-paper+prototype.pool_sizes=1
    - tcpl-paper
    - tcpl-paper+committee.prototype=off
    - tcpl-paper+committee.prediction=off+committee.prototype=off
    - tcpl-paper+committee.prediction=off
    - tcpl-paper+committee.confidence=off+committee.prediction=off
    - tcpl-paper+committee.confidence=off
    - tcpl-paper+committee.confidence=off+committee.prototype=off
    - tcpl-paper+committee.confidence=off+committee.prediction=off+committee.prototype=off
  idc-ablations:
    - idc-paper+memory.value_lr=0
    - idc-paper
    - idc-paper+memory.value_lr=1e-4
    - idc-paper+memory.value_lr=1e-4+memory.score=mean
    - idc-paper+memory.value_lr=1e-4+memory.score=mean+memory.values=support
titles:
  source-only: Source only
  zero-shot: Zero-shot
  dann: DANN
  cdan: CDAN
  mdd: MDD
  mcc: MCC
  shot: SHOT
  spl: SPL
  label-propagation: Label propagation
  tcpl-paper: TCPL
  idc-paper: IDC
  nearest-examples: Nearest examples (ours)
  foundation: Foundation recipe (ours)
  demo: Demo recipe (ours)
  tcpl: Prototypes (ours)
  tcpl-balanced: Prototypes with a balanced committee (ours)
  idc: Memory (ours)
  dann-prototype: DANN with prototypes (ours)
  cdan-prototype: CDAN with prototypes (ours)
  mdd-prototype: MDD with prototypes (ours)
  dann-memory: DANN with a memory (ours)
  cdan-memory: CDAN with a memory (ours)
  mdd-memory: MDD with a memory (ours)
  pl: our labeler
  none: no alignment
  class_shares=even: even class shares
  text=off: no class names
  labeler=committee: TCPL's committee
  labeler=source-only: taught its own answers
  prototype.pool_sizes=1: one scale
  prototype.discrimination_weight=0: no discrimination loss
  committee.confidence=off: no confidence criterion
  committee.prediction=off: no prediction criterion
  committee.prototype=off: no prototype criterion
  memory.value_lr=0: fixed values (SIM)
  memory.score=mean: mean score
  memory.values=support: values by support
