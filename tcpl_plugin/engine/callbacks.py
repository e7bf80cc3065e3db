"""Our own callbacks: rebuilding the pseudo-labels, and tying the head's evidence to real images."""

from dataclasses import dataclass

from tcpl_plugin import ranks
from tcpl_plugin.data.sampling import derive_seed
from tcpl_plugin.devices import autocast
from tcpl_plugin.engine.passes import consult_committee, project_head
from tcpl_plugin.engine.training import Callback, Training
from tcpl_plugin.heads.evidence import EvidenceHead
from tcpl_plugin.options import count_of
from tcpl_plugin.pseudo_labels.committee import CommitteeOptions


def evenly_spaced(count: int, steps: int) -> set[int]:
    return {max(1, turn * steps // (count + 1)) for turn in range(1, count + 1)}


@dataclass
class Committee(Callback):
    options: CommitteeOptions

    def on_step(self, training: Training) -> None:
        target = training.views("target")
        count = count_of(self.options.refreshes, training.epochs(target))
        if training.steps_done in evenly_spaced(count, training.steps):
            ranks.share_buffers(training.classifier)
            seed = derive_seed(training.seed, "committee", training.steps_done)
            with autocast(training.device, training.dtype):
                training.store.replace(consult_committee(training.classifier, target, self.options, seed))


class Projection(Callback):
    """Projects prototypes, or refreshes a memory's keys. Training always ends on it."""

    @staticmethod
    def steps(training: Training) -> set[int]:
        head = training.classifier.head
        points = head.projection_points(training.epochs(training.source)) if isinstance(head, EvidenceHead) else []
        return {max(1, round(point * training.steps)) for point in points}

    def on_step(self, training: Training) -> None:
        if training.steps_done in self.steps(training) | {training.steps}:
            self.project(training)

    @staticmethod
    def project(training: Training) -> None:
        training.check_weights()
        project_head(training.classifier, training)
