"""The callback that ties the head's evidence to real images."""

from tcpl_plugin.nn.heads.evidence import EvidenceHead
from tcpl_plugin.training.passes import project_head
from tcpl_plugin.training.training import Callback, Training


def evenly_spaced(count: int, steps: int) -> set[int]:
    return {max(1, turn * steps // (count + 1)) for turn in range(1, count + 1)}


class Projection(Callback):
    """Projects prototypes, or refreshes a memory's keys. Training always ends on it."""

    @staticmethod
    def steps(training: Training) -> set[int]:
        head = training.classifier.head
        epochs = training.epochs(training.source or training.views("target"))
        points = head.projection_points(epochs) if isinstance(head, EvidenceHead) else []
        return {max(1, round(point * training.steps)) for point in points}

    def on_step(self, training: Training) -> None:
        if training.steps_done in self.steps(training) | {training.steps}:
            self.project(training)

    project = staticmethod(project_head)
