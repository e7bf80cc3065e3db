"""TCPL's committee as a labeler of arrays."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor
from torch.nn import functional as F

from tcpl_plugin.labelers.arrays import Array, checked
from tcpl_plugin.labelers.criteria import CommitteeOptions, Predictions, criteria_met
from tcpl_plugin.labelers.probe import fit_probe
from tcpl_plugin.labelers.space import group_means
from tcpl_plugin.utils.sampling import UNSET

PUBLISHED = {"proposer": "model", "threshold": 0.97, "prototype": True}


def committee(
    source_features: Array,
    source_labels: Array,
    target_features: Array,
    *,
    strong_features: Sequence[Array] = (),
    options: CommitteeOptions | None = None,
    seed: int = 0,
) -> Tensor:
    """One vote of TCPL's committee, on the source-only classifier, with the source's class means as prototypes.

    In training, `ConsistencyPseudoLabeler` has the committee vote at every step, on the model that is being trained.

    Args:
        source_features: (S, D) pooled features.
        source_labels: (S,) classes, as numbers or names.
        target_features: (T, D), from the same backbone.
        strong_features: One (T, D) for each strong view of the target. With none, the clean image votes alone.
        options: The criteria and the threshold, where they differ from the published ones.
        seed: Of the source-only classifier.

    Returns:
        Labels (T,), as positions in the sorted classes, and -1 where the answer is not agreed on.

    Reference:
        Gao, Ma and Xu, "Learning transferable conceptual prototypes for interpretable unsupervised domain
        adaptation", arXiv 2310.08071, equation 5.

    Example:
        labels = committee(source_features, source_labels, target_features, strong_features=[first, second, third])
    """
    source, labels, target, classes = checked(source_features, source_labels, target_features)
    probe, means = fit_probe(source, labels, len(classes), seed), F.normalize(group_means(source, labels), dim=1)
    views = [checked(source, labels, view).target for view in strong_features] or [target]
    predictions = [Predictions(probe(view), partial((view @ means.T).argmax, 1)) for view in views]
    given = {} if options is None else options.model_dump(exclude_unset=True)
    logits = probe(target)
    met = criteria_met(logits.argmax(1), logits, predictions, CommitteeOptions.model_validate(PUBLISHED | given))
    return logits.argmax(1).masked_fill(~met.all(1), UNSET)
