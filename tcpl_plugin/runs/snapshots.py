"""Models from along the way, kept as runs."""

import copy
from dataclasses import dataclass, replace

from tcpl_plugin.runs.finish import Trained
from tcpl_plugin.runs.folder import RunFolder
from tcpl_plugin.runs.writer import write_run
from tcpl_plugin.training.callbacks import evenly_spaced
from tcpl_plugin.training.classifier import Classifier
from tcpl_plugin.training.passes import project_head
from tcpl_plugin.training.training import Callback, Training
from tcpl_plugin.utils import ranks


@dataclass
class Snapshots(Callback):
    """A copy of the head is projected, so that the snapshot can explain and training goes on undisturbed."""

    trained: Trained
    folder: RunFolder

    def on_step(self, training: Training) -> None:
        trained, step = self.trained, training.steps_done
        if step in evenly_spaced(trained.config.snapshots, training.steps):
            head, snapshot = copy.deepcopy(trained.classifier.head), self.folder.snapshot(step)
            project_head(Classifier(training.classifier.backbone, head), training)
            if ranks.rank() == 0:
                projected = replace(trained, classifier=Classifier(trained.classifier.backbone, head))
                write_run(snapshot, projected.contents({"steps": step, "target_accuracy": None}))
