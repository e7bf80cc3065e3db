"""What happens between steps: rebuilding the pseudo-labels, and tying the head's evidence to real images."""

import torch
from torch import Tensor

from tcpl_plugin import ranks
from tcpl_plugin.data.sampling import derive_seed, generator_for
from tcpl_plugin.data.views import Views
from tcpl_plugin.devices import autocast
from tcpl_plugin.engine.passes import anchor_head, consult_committee
from tcpl_plugin.methods.classifier import Classifier
from tcpl_plugin.options import count_of
from tcpl_plugin.pseudo_labels.committee import CommitteeOptions
from tcpl_plugin.pseudo_labels.store import LabelStore


class Upkeep:
    """Shared by our trainer and by tllib's loops. Its only state is `store`."""

    def __init__(
        self,
        classifier: Classifier,
        source: Views,
        labels: Tensor,
        target: Views | None,
        committee: CommitteeOptions | None,
        *,
        steps: int,
        batch_size: int,
        seed: int,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.classifier, self.source, self.labels, self.target = classifier, source, labels, target
        self.committee, self.batch_size, self.seed, self.dtype = committee, batch_size, seed, dtype
        self.store = LabelStore(len(target or ()))
        drawn = steps * batch_size * ranks.count()
        points = classifier.head.anchor_points(drawn / len(source))
        self.anchor_steps = {round(point * steps) for point in points} | {steps}
        refreshes = count_of(committee.refreshes, drawn / len(target)) if committee and target else 0
        self.refresh_steps = {max(1, turn * steps // (refreshes + 1)) for turn in range(1, refreshes + 1)}

    def draw(self, step: int) -> tuple[Tensor, Tensor]:
        """The target images that a step trains on, and their pseudo-labels."""
        assert self.committee is not None
        generator = generator_for(self.seed, "pseudo-labelled", ranks.turn(step))
        return self.store.draw(self.batch_size, self.committee.balanced, generator)

    def pseudo_labelled_batch(self, step: int) -> tuple[Tensor, Tensor]:
        """Their strong views, and their pseudo-labels."""
        assert self.target is not None
        indices, labels = self.draw(step)
        views = self.target.strong(indices, generator_for(self.seed, "strong", ranks.turn(step)))
        return views, labels.to(views.device, non_blocking=True)

    def after(self, steps_done: int, force_anchor: bool = False) -> None:
        if steps_done in self.refresh_steps:
            self.refresh(steps_done)
        if force_anchor or steps_done in self.anchor_steps:
            self.anchor()

    def refresh(self, steps_done: int) -> None:
        assert self.committee is not None
        assert self.target is not None
        ranks.share_buffers(self.classifier)
        seed = derive_seed(self.seed, "committee", steps_done)
        with autocast(next(self.classifier.parameters()).device, self.dtype):
            self.store.replace(consult_committee(self.classifier, self.target, self.committee, seed))

    def anchor(self) -> None:
        """In fp32, as prediction is: encoding an anchor's image again must give the anchor."""
        ranks.share_buffers(self.classifier)
        with autocast(next(self.classifier.parameters()).device, torch.float32):
            anchor_head(self.classifier, self.source, self.labels, self.target, self.store.labels)
