"""The pseudo-labeler for fine-tuning: a proposer gives each label, and TCPL's committee checks it on strong views."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from tcpl_plugin.labelers.criteria import CommitteeOptions, Predictions, criteria_met
from tcpl_plugin.nn.augment import AugmentOptions, distorted_view
from tcpl_plugin.nn.feature_queue import FeatureQueue
from tcpl_plugin.nn.losses import TsallisOptions, weighted_tsallis_entropy
from tcpl_plugin.utils.errors import TcplError, suggestion
from tcpl_plugin.utils.features import in_process_group, send
from tcpl_plugin.utils.options import checked_options
from tcpl_plugin.utils.sampling import UNSET, generator_for

TCPL_PAPER = {
    "proposer": "model",
    "augmentation": "fixmatch",
    "source_share": 0,
    "views": 3,
    "threshold": 0.97,
    "prototype": True,
    "surest_share": 1,
    "consistency_weight": 0,
    "contrastive_weight": 0,
}
"""The published settings, as in the recipe `tcpl-paper`. Tsallis entropy has the weight 1 there."""
INTERVAL, SLOWING = 50, 20
"""Steps between two runs of the proposer. Features move less as training goes on, so later it is steps / SLOWING."""
LABEL_WEIGHT = 0.3
"""Beside the consistency loss. At full weight, the labels hold the model to the proposer's early mistakes."""
CONTRASTIVE_TEMPERATURE = 0.2


class ConsistencyPseudoLabeler(nn.Module):
    """Self-training on the target, for any classifier that gives logits and features. It makes no pass of its own.

    It keeps the features of the last steps, and now and then a proposer labels them: by default, our clustering. A new
    image gets the label ŷ of its neighbours among them. The label is kept if it is among the surest of its class, and
    the committee agrees (equation 5 of Gao, Ma and Xu, arXiv 2310.08071). With p and q the predictions on the
    image and on a strong view of it, and π the proposed share of each class, the loss is

        weight · mean(mask · CE(strong view, ŷ)) + Σ_c w_c (1 - 2 Σ_i p_ic q_ic / Σ_i (p_ic + q_ic)),  w ∝ √π,

    plus InfoNCE between the two views' features. Labels alone would keep the model to its early mistakes. The second
    term lets a class win back images from another, and the third needs no label at all.

    Args:
        target_dataset: Only for `attach`: any Dataset of images or of (image, label) pairs. Its labels are not used.
        labeler: The proposer: "auto" for our clustering, any registered labeler, or "model" for the model's own answer.
        class_shares: "even" if you know that the target has every class in about equal numbers.
        recipe: "tcpl-paper", for the published settings.
        unknown: The target may hold images of other classes, which are then not trained on.
        seed: Of the strong views. By default, torch's own.
        **options: A recipe's `committee` keys, such as `threshold` and `views`. `tsallis` and `augment` take their
            sections as dictionaries.

    Example:
        labeler = tcpl_plugin.ConsistencyPseudoLabeler()
        y, f = classifier(torch.cat([x_s, x_t]))
        (y_s, y_t), (f_s, f_t) = y.chunk(2), f.chunk(2)
        pseudo_loss, mask, pseudo_labels = labeler(classifier, x_t, y_t, f_t, f_s, labels_s)
    """

    counters: Tensor
    """The seed, the steps taken, and the step of the last proposal. `_counters` is their copy on the host."""

    def __init__(
        self,
        target_dataset: Any = None,
        labeler: str = "auto",
        class_shares: str = "unknown",
        *,
        recipe: str | None = None,
        unknown: bool = False,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if recipe not in (None, "tcpl-paper"):
            raise TcplError(f"A pseudo-labeler's recipe is tcpl-paper, not '{recipe}'. IDC has no pseudo-labels.")
        if class_shares not in ("unknown", "even"):
            raise TcplError(f"class_shares is 'unknown' or 'even', not {class_shares!r}.")
        tsallis = ({"weight": 1} if recipe else {}) | options.pop("tsallis", {})
        self.tsallis = checked_options(TsallisOptions, tsallis, "tsallis")
        self.augment = checked_options(AugmentOptions, options.pop("augment", {}), "augment")
        proposer = {} if labeler in ("auto", "committee") else {"proposer": labeler}
        self.options = checked_options(
            CommitteeOptions, (TCPL_PAPER if recipe else {}) | proposer | options, "committee"
        )
        if self.options.proposer not in ("clustering", "model"):
            _check_registered(self.options.proposer)
        self.target_dataset, self.class_shares, self.unknown = target_dataset, class_shares, unknown
        self.interval, self.queue = INTERVAL, FeatureQueue()
        self._counters = [torch.initial_seed() % 2**63 if seed is None else seed, 0, 0]
        self.register_buffer("counters", torch.tensor(self._counters))

    def forward(
        self,
        classifier: nn.Module,
        x_t: Tensor,
        y_t: Tensor,
        f_t: Tensor,
        f_s: Tensor,
        labels_s: Tensor,
        strong_views: Sequence[Tensor] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, a mask (B,) that is 1 where a label is accepted and 0 elsewhere, and the pseudo-labels (B,).

        Args:
            classifier: In training mode. It is called on the strong views.
            x_t: The target's batch (B, C, H, W), as the classifier took it.
            y_t: Its logits (B, C).
            f_t: Its features (B, F).
            f_s: The source's features (B, F).
            labels_s: The source's labels (B,).
            strong_views: Strong views of `x_t`, if you make your own.
        """
        if f_t.shape[1:] == y_t.shape[1:] and hasattr(getattr(classifier, "module", classifier), "step"):
            raise TcplError(
                "MDD's second output is no feature. Use classifier(x, return_features=True), or bottleneck."
            )
        if self.options.refreshes is not None:
            raise TcplError("`refreshes` needs the length of the training, which only `attach` knows. Leave it out.")
        self.to(y_t.device)
        self.begin_step(y_t.shape[1])
        views = strong_views or self.strong_views(x_t)
        with running_statistics_kept(classifier, len(x_t)):
            losses, mask, labels = self.losses(_predicting(classifier), views, y_t, f_t, f_s, labels_s)
        return torch.stack(list(losses.values())).sum(), mask, labels

    def accepted_counts(self, num_classes: int) -> list[int]:
        """How many labels of each class were accepted, among the last thousand or so target images.

        Args:
            num_classes: C.
        """
        return self.queue.accepted_counts(num_classes)

    def begin_step(self, num_classes: int) -> None:
        """The part of a step that runs on the host."""
        self.propose_if_due(num_classes)
        seed, steps, proposed_at = self._counters
        self._set_counters(seed, steps + 1, proposed_at)

    def propose_if_due(self, num_classes: int) -> None:
        """This waits for the device, so a trainer calls it between its steps."""
        seed, steps, proposed_at = self._counters
        if self.options.proposer != "model" and steps - proposed_at >= max(self.interval, steps // SLOWING):
            self.queue.propose(num_classes, self.options.proposer, self.class_shares == "even", self.unknown, seed)
            self._set_counters(seed, steps, steps)

    def augment_source(self, x_s: Tensor) -> Tensor:
        """The source's batch (B, C, H, W), with half of its images replaced by strong views. Using it is optional.

        Args:
            x_s: As the classifier would take it.

        Example:
            y, f = classifier(torch.cat([labeler.augment_source(x_s), x_t]))
        """
        count = int(self.options.source_share * len(x_s))
        return torch.cat([*self._views(x_s[:count], "source", 1), x_s[count:]]) if count else x_s

    def strong_views(self, x_t: Tensor) -> list[Tensor]:
        """The committee's views of a batch."""
        return self._views(x_t, "target", self.options.views)

    def losses(
        self,
        predict: Callable[[Any], Predictions],
        views: Sequence[Any],
        y_t: Tensor,
        f_t: Tensor,
        f_s: Tensor,
        labels_s: Tensor,
    ) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """The rest of a step, with fixed shapes and no wait for the device. Only the first view is trained on."""
        options, num_classes = self.options, y_t.shape[1]
        strong = predict(views[0])
        with torch.no_grad():
            committee = [strong, *map(predict, views[1:])]
        with torch.autocast(y_t.device.type, enabled=False):
            y_t, y_strong = y_t.float(), strong.logits.float()
            with torch.no_grad():
                labels, confidence, is_known = self._proposal(y_t, f_t)
                mask = criteria_met(labels, y_t, committee, options).all(1) & (confidence > 0)
                mask &= self.queue.share_surer(labels, confidence, num_classes) < options.surest_share
                self.queue.write(f_s, labels_s, f_t, labels.masked_fill(~is_known, UNSET), confidence, mask)
                shares = F.normalize(self.queue.proposed_counts(num_classes) + 1, p=1, dim=0)
            weights = mask / (num_classes * shares[labels]) if options.balanced else mask.float()
            cross_entropy = (weights * F.cross_entropy(y_strong, labels, reduction="none")).mean()
            default_weight = LABEL_WEIGHT if options.consistency_weight else 1
            losses = {"pseudo_label": (default_weight if options.weight is None else options.weight) * cross_entropy}
            if options.consistency_weight:
                is_even = options.balanced or self.class_shares == "even"
                class_weights = torch.ones_like(shares) if is_even else shares.sqrt()
                loss = consistency_loss(y_t, y_strong, class_weights, is_known)
                losses["consistency"] = options.consistency_weight * loss
            if options.contrastive_weight and strong.features is not None and strong.features.shape == f_t.shape:
                losses["contrastive"] = options.contrastive_weight * contrastive_loss(f_t, strong.features)
            if self.tsallis.weight:
                losses["tsallis"] = weighted_tsallis_entropy(y_t, self.tsallis)
        return losses, mask.float(), labels

    def fit_schedule(self, steps: int, refreshes: int | None) -> None:
        """For a loop whose length is known: ask the proposer `refreshes` times, and by default often in a short one."""
        self.interval = max(1, min(INTERVAL, steps // 8) if refreshes is None else steps // (refreshes + 1))

    @torch.no_grad()
    def _views(self, inputs: Tensor, domain: str, count: int) -> list[Tensor]:
        """They depend only on the seed, the step and the rank."""
        seed, steps, _ = self._counters
        rank = distributed.get_rank() if in_process_group() else 0
        generator = generator_for(seed, f"{domain} views {rank}", steps)
        view = distorted_view
        if self.options.augmentation == "fixmatch":
            from tcpl_plugin.nn.fixmatch import fixmatch_view as view  # which only the published settings need
        with torch.autocast(inputs.device.type, enabled=False):
            views = [view(inputs.float(), self.augment, generator) for _ in range(count)]
        return [torch.empty_like(inputs).copy_(one) for one in views]  # in the batch's own type and layout

    def _set_counters(self, *counters: int) -> None:
        self._counters = list(counters)
        self.counters.copy_(send(torch.tensor(counters), self.counters.device))

    def _proposal(self, y_t: Tensor, f_t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each image's label, the proposer's confidence in it or 0 for none, and whether it is of a known class."""
        confidence, answers = y_t.softmax(1).max(1)
        if self.options.proposer == "model":
            return answers, confidence, torch.ones_like(answers, dtype=torch.bool)
        votes = self.queue.votes(f_t, y_t.shape[1])
        confidence, labels = votes[:, :-1].max(1)
        is_known = votes[:, -1] <= confidence
        return torch.where(confidence > 0, labels, answers), confidence * is_known, is_known

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._counters = self.counters.tolist()


def consistency_loss(weak: Tensor, strong: Tensor, class_weights: Tensor, counted: Tensor) -> Tensor:
    """One less the overlap, class by class, of the predictions on two views (B, C) of the `counted` (B,) images.

    Each class's overlap is a share of its own mass, as in minimum class confusion (Jin, Wang, Long and Wang, 2020), so
    the model gains nothing by giving one class every image.
    """
    p, q = (logits.softmax(1) * counted[:, None] for logits in (weak, strong))
    overlap = 2 * (p * q).sum(0) / ((p + q).sum(0) + 1e-8)
    return 1 - (overlap * class_weights).sum() / class_weights.sum()


def contrastive_loss(weak: Tensor, strong: Tensor) -> Tensor:
    """InfoNCE (van den Oord, Li and Vinyals, 2018) between the features (B, F) of two views of the same images.

    It needs no label, so it teaches what a view does not change even on the images whose label is wrong.
    """
    weak, strong = (F.normalize(view.float() - view.float().mean(0), dim=1) for view in (weak, strong))
    logits = weak @ strong.T / CONTRASTIVE_TEMPERATURE
    return -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal().mean() / 2


@contextmanager
def running_statistics_kept(model: nn.Module, batch_size: int) -> Iterator[None]:
    """Strong views are not what the model will be asked about, so batch norm must not remember them."""
    switch = "track_running_stats" if batch_size > 1 else "training"  # one image has no statistics of its own
    layers = [layer for layer in model.modules() if isinstance(layer, _BatchNorm) and getattr(layer, switch)]
    for layer in layers:
        setattr(layer, switch, False)
    try:
        yield
    finally:
        for layer in layers:
            setattr(layer, switch, True)


def _check_registered(name: str) -> None:
    from tcpl_plugin.labelers.proposal import LABELERS  # here, since the parts import quickly without it

    if name not in LABELERS:
        raise TcplError(f"No labeler is called '{name}'.{suggestion(name, LABELERS)} There are {', '.join(LABELERS)}.")


def _predicting(classifier: Any) -> Callable[[Tensor], Predictions]:
    # DistributedDataParallel expects one forward pass for each backward pass. It still averages these gradients.
    model = classifier.module if isinstance(classifier, nn.parallel.DistributedDataParallel) else classifier

    def predict(inputs: Tensor) -> Predictions:
        if hasattr(model, "outputs"):
            output = model.outputs(inputs)
            return Predictions(output.logits, lambda: model.head.nearest_class(output), output.features)
        if hasattr(model, "adv_head"):  # tllib's classifier for MDD, whose second output is no feature
            features = model.bottleneck(model.backbone(inputs))
            return Predictions(model.head(features), features=features)
        output = model(inputs)
        return Predictions(output) if isinstance(output, Tensor) else Predictions(output[0], features=output[1])

    return predict


PseudoLabeler = ConsistencyPseudoLabeler
