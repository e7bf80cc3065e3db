"""The callback that renews SHOT's pseudo-labels."""

from torch import Tensor

from tcpl_plugin.nn.losses.shot import Shot, centroid_labels
from tcpl_plugin.training.passes import collect
from tcpl_plugin.training.training import Callback, Training
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.devices import autocast
from tcpl_plugin.utils.features import Features

REFRESHES = 15
"""As in the authors' code, where that is one an epoch."""


class CentroidLabels(Callback):
    """Labels the target when the source is put away, or at the start if it never is, and at even intervals after."""

    def on_step(self, training: Training) -> None:
        start, classifier = training.source_free_from or 0, training.classifier
        if training.steps_done not in {
            start + turn * (training.steps - start) // REFRESHES for turn in range(REFRESHES)
        }:
            return

        def measure(encoded: Features) -> list[Tensor]:
            output = classifier.head(encoded)
            return [output.features.float(), output.logits.float().softmax(1)]

        ranks.share_buffers(classifier)
        with autocast(training.device, training.dtype):
            outputs = collect("labelling", classifier, training.views("target"), measure)
        (shot,) = (term for term in training.method.terms.values() if isinstance(term, Shot))
        shot.labels.copy_(ranks.from_first(centroid_labels(*outputs)))
