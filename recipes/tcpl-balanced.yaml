# The consistency pseudo-labeler with every class weighed alike, and ten prototypes a class from either domain.
# It assumes that the target has every class in about equal numbers.
head: prototype
alignment: none
pseudo_labels: on
labeler: committee
class_shares: even
prototype: {per_class: 10, scale: 1, max_overlap: 1, guessed_evidence: on}
