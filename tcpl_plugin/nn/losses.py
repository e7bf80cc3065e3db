"""The terms of a step's loss: cross-entropy, DANN, CDAN, MDD, Tsallis entropy, MCC and SHOT."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from tcpl_plugin.nn.head import HeadOutput, Step, known_cross_entropy
from tcpl_plugin.nn.linear import two_layer_classifier
from tcpl_plugin.utils.options import Options
from tcpl_plugin.utils.sampling import UNSET

# Office-Home (65 classes × 256) fits, as in tllib's recipes; DomainNet does not.
WIDEST_OUTER_PRODUCT = 2**15
TSALLIS_WEIGHT = 3
"""Where `Tsallis` is used with no weight given. It is divided by the number of classes, like any other."""


class LossOptions(Options):
    trade_off: float = Field(default=1, ge=0)
    """Weight of the loss."""


class Loss(nn.Module):
    """A term of a step's loss. Write `forward(source, target)` for two `HeadOutput`s, or `loss` to see a whole `Step`.

    Args:
        features_dim: The width of the head's features.
        num_classes: How many classes there are.
        options: An `options_type`, whose fields become flags and recipe keys.

    Example:
        class Entropy(tcpl_plugin.Loss):
            def forward(self, source, target):
                return torch.special.entr(target.logits.softmax(1)).sum(1).mean()
    """

    options_type: ClassVar[type[Options]] = LossOptions
    needs: ClassVar[tuple[str, ...]] = ("source", "target")
    """The parts of a `Step` that are sampled for it: "source", "target" or "pseudo_labelled"."""

    def __init__(self, features_dim: int, num_classes: int, options: Any = None) -> None:
        super().__init__()
        self.options: Any = options or self.options_type()
        self.weight: float = getattr(self.options, "trade_off", 1)

    def prepare(self, target_size: int) -> None:
        """Called once before training. Register here any buffer that has a row for each of `Step.target_images`."""

    def loss(self, step: Step) -> Tensor:
        """Unweighted, and a scalar. Every parameter minimises it."""
        return self(step.source, step.target)


def certainty_weights(probabilities: Tensor) -> Tensor:
    """(B,) weights ∝ 1 + exp(-entropy), with mean 1 and no gradient. The 1e-5 is tllib's."""
    probabilities = probabilities.detach()
    weights = 1 + torch.exp((probabilities * (probabilities + 1e-5).log()).sum(1))
    return weights / weights.mean()


class SourceCrossEntropy(Loss):
    needs = ("source",)

    def loss(self, step: Step) -> Tensor:
        return F.cross_entropy(step.source.logits, step.labels)


class PseudoLabelCrossEntropy(Loss):
    needs = ("pseudo_labelled",)

    def loss(self, step: Step) -> Tensor:
        return known_cross_entropy(step.pseudo_labelled.logits, step.pseudo_labels)


class AdversaryOptions(LossOptions):
    hidden: int = Field(default=1024, ge=1)
    """Width of the adversary's hidden layers."""
    ramp_steps: int = Field(default=1000, ge=1)
    """The reversed gradient grows as tanh(step / (2 · ramp_steps))."""


class DiscriminatorOptions(AdversaryOptions):
    entropy_weights: bool = False
    """Let confidently classified images count more."""


class GradientReversal(nn.Module):
    """The identity, whose gradient is multiplied by -ceiling · tanh(steps / (2 · ramp_steps)).

    The step count is a buffer: it is checkpointed, and a compiled step is not recompiled as it grows. A compiled graph
    may keep that buffer for its backward pass, so there it does not advance. A loop that compiles therefore turns
    `auto_step` off, and calls `step` after each backward pass, whether that was compiled or not.
    """

    steps: Tensor

    def __init__(self, ramp_steps: int, ceiling: float = 1) -> None:
        super().__init__()
        self.ramp_steps, self.ceiling = ramp_steps, ceiling
        self.auto_step = True
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(self, inputs: Tensor, advance: bool = False) -> Tensor:
        strength = self.ceiling * torch.tanh(self.steps / (2 * self.ramp_steps))
        if advance and self.auto_step and not torch.compiler.is_compiling():
            self.step()
        return inputs.detach() + strength * (inputs.detach() - inputs)

    def step(self) -> None:
        self.steps += 1


class DomainAdversary(nn.Module):
    """A discriminator behind a reversal: it learns to tell the domains apart, and its inputs learn not to let it."""

    def __init__(self, in_features: int, options: DiscriminatorOptions) -> None:
        super().__init__()
        self.entropy_weights = options.entropy_weights
        self.reversal = GradientReversal(options.ramp_steps)
        layers: list[nn.Module] = []
        for width in (in_features, options.hidden):
            layers += [nn.Linear(width, options.hidden, bias=False), nn.BatchNorm1d(options.hidden), nn.ReLU()]
        self.discriminator = nn.Sequential(*layers, nn.Linear(options.hidden, 1))

    def forward(self, inputs: Tensor, probabilities: Tensor, source_count: int) -> Tensor:
        """Binary cross-entropy of `inputs` (B, F), of which the first `source_count` are from the source."""
        logits = self.discriminator(self.reversal(inputs, advance=self.training))[:, 0].float()
        is_source = (torch.arange(len(logits), device=logits.device) < source_count).float()
        weights = certainty_weights(probabilities) if self.entropy_weights else None
        return F.binary_cross_entropy_with_logits(logits, is_source, weights)


class Dann(Loss):
    """DANN (Ganin and Lempitsky, 2015): a discriminator sees the features. Its arguments are a `Loss`'s.

    Example:
        dann = Dann(head.features_dim, 31)  # give its parameters to the optimizer too
        loss = dann(head(source_maps), head(target_maps))  # a scalar
    """

    options_type = DiscriminatorOptions

    def __init__(self, features_dim: int, num_classes: int, options: DiscriminatorOptions | None = None) -> None:
        super().__init__(features_dim, num_classes, options)
        self.adversary = DomainAdversary(features_dim, self.options)

    def forward(self, source: HeadOutput, target: HeadOutput) -> Tensor:
        probabilities = torch.cat([source.logits, target.logits]).float().softmax(1)
        return self.adversary(torch.cat([source.features, target.features]), probabilities, len(source.logits))


class CdanOptions(DiscriminatorOptions):
    randomized: bool | None = None
    """Use the randomized map. By default, when classes × features exceeds 32,768."""
    randomized_dim: int = Field(default=1024, ge=1)
    """Size of the randomized map."""


class Cdan(Loss):
    """CDAN (Long et al., 2018): the discriminator sees prediction g ⊗ features f, or (R_g · g) ⊙ (R_f · f) / √d.

    Example:
        cdan = Cdan(head.features_dim, 31, Cdan.options_type(entropy_weights=True))
        loss = cdan(head(source_maps), head(target_maps))
    """

    options_type = CdanOptions
    feature_map: Tensor
    class_map: Tensor

    def __init__(self, features_dim: int, num_classes: int, options: CdanOptions | None = None) -> None:
        super().__init__(features_dim, num_classes, options)
        width, options = features_dim * num_classes, self.options
        self.randomized = width > WIDEST_OUTER_PRODUCT if options.randomized is None else options.randomized
        if self.randomized:
            width = options.randomized_dim
            self.register_buffer("feature_map", torch.randn(features_dim, width))
            self.register_buffer("class_map", torch.randn(num_classes, width))
        self.adversary = DomainAdversary(width, options)

    def forward(self, source: HeadOutput, target: HeadOutput) -> Tensor:
        features = torch.cat([source.features, target.features])
        probabilities = torch.cat([source.logits, target.logits]).detach().float().softmax(1)
        if self.randomized:
            joint = (features @ self.feature_map) * (probabilities @ self.class_map) / self.options.randomized_dim**0.5
        else:
            joint = (probabilities[:, :, None] * features[:, None, :]).flatten(1)
        return self.adversary(joint, probabilities, len(source.logits))


class MddOptions(AdversaryOptions):
    margin: float = Field(default=4, gt=0)
    """Weight of the source term (γ)."""


def disparity_loss(
    source_logits: Tensor, source_adversarial: Tensor, target_logits: Tensor, target_adversarial: Tensor, margin: float
) -> Tensor:
    """-γ · log p'(ŷ) on the source, -log(1 - p'(ŷ)) on the target; p' is the adversary's, ŷ the head's prediction.

    1 - p'(ŷ) is taken as the other classes' mass in log space, which keeps a gradient however sure the adversary is.
    """
    agreement = F.cross_entropy(source_adversarial.float(), source_logits.argmax(1))
    predicted = F.one_hot(target_logits.argmax(1), target_logits.shape[1]).bool()
    others = target_adversarial.float().log_softmax(1).masked_fill(predicted, -torch.inf).logsumexp(1)
    return margin * agreement - others.mean()


class Mdd(Loss):
    """MDD (Zhang et al., 2019): an adversary learns to agree with the head on the source and to differ on the target.

    Example:
        mdd = Mdd(head.features_dim, 31, Mdd.options_type(margin=4))
        loss = mdd(head(source_maps), head(target_maps))
    """

    options_type = MddOptions

    def __init__(self, features_dim: int, num_classes: int, options: MddOptions | None = None) -> None:
        super().__init__(features_dim, num_classes, options)
        self.reversal = GradientReversal(self.options.ramp_steps, ceiling=0.1)
        self.classifier = two_layer_classifier(features_dim, self.options.hidden, num_classes, dropout=0.5)

    def adversarial_logits(self, features: Tensor) -> Tensor:
        return self.classifier(self.reversal(features))

    def forward(self, source: HeadOutput, target: HeadOutput) -> Tensor:
        adversarial = self.classifier(
            self.reversal(torch.cat([source.features, target.features]), advance=self.training)
        )
        count = len(source.logits)
        return disparity_loss(
            source.logits, adversarial[:count], target.logits, adversarial[count:], self.options.margin
        )


class TsallisOptions(Options):
    weight: float | None = Field(default=None, ge=0)
    """Weight of Tsallis entropy, times the number of classes. By default the pseudo-labeler has none."""
    alpha: float = Field(default=1.9, gt=1)
    """The entropic index."""
    temperature: float = Field(default=2.5, gt=0)
    """Softens the predictions."""


class Tsallis(Loss):
    """Tsallis entropy (Liu et al., 2021): least when the target's predictions are sure and cover every class.

    Example:
        loss = Tsallis(head.features_dim, 31)(head(source_maps), head(target_maps))
    """

    options_type = TsallisOptions
    needs = ("target",)

    def forward(self, source: HeadOutput, target: HeadOutput) -> Tensor:
        return weighted_tsallis_entropy(target.logits, self.options)


def weighted_tsallis_entropy(logits: Tensor, options: TsallisOptions) -> Tensor:
    weight = TSALLIS_WEIGHT if options.weight is None else options.weight
    return weight / logits.shape[1] * tsallis_entropy(logits, options.alpha, options.temperature)


def tsallis_entropy(logits: Tensor, alpha: float, temperature: float) -> Tensor:
    """(C - Σ_c Σ_i w_i p_ic^α / S_c) / (α - 1) with S_c = Σ_i w_i p_ic, for logits (B, C).

    It is 0 only when the predictions are sure and cover every class, so it sharpens without inviting collapse.
    """
    log_probabilities = (logits.float() / temperature).log_softmax(1)
    weights = certainty_weights(log_probabilities.exp())
    # w_i p_ic / S_c, in log space: a class that no image claims must not give 0 / 0.
    members = (log_probabilities + weights.log()[:, None]).softmax(0)
    return (logits.shape[1] - (members * ((alpha - 1) * log_probabilities).exp()).sum()) / (alpha - 1)


class MccOptions(LossOptions):
    temperature: float = Field(default=2.5, gt=0)
    """Softens the predictions."""


class Mcc(Loss):
    """MCC (Jin et al., 2020): the mean share of each class's target mass that also goes to other classes.

    Example:
        loss = Mcc(head.features_dim, 31)(head(source_maps), head(target_maps))
    """

    options_type = MccOptions
    needs = ("target",)

    def forward(self, source: HeadOutput, target: HeadOutput) -> Tensor:
        # It is Tsallis entropy at an index of 2, as a mean over the classes.
        return tsallis_entropy(target.logits, 2, self.options.temperature) / target.logits.shape[1]


class ShotOptions(LossOptions):
    label_weight: float = Field(default=0.3, ge=0)
    """Weight of the cross-entropy on the centroids' pseudo-labels (β)."""


class Shot(Loss):
    """SHOT's loss on the target: mean entropy - entropy of the mean prediction + β · cross-entropy on pseudo-labels.

    Its arguments are a `Loss`'s. `labels` (T,) holds the target's pseudo-labels, which training renews with
    `centroid_labels`. The recipe `shot` adds the rest of the method: the source first, then a frozen classifier.
    Reference: Liang, Hu and Feng, "Do We Really Need to Access the Source Data?", ICML 2020.
    """

    options_type = ShotOptions
    needs = ("target",)
    labels: Tensor

    def prepare(self, target_size: int) -> None:
        self.register_buffer("labels", torch.full((target_size,), UNSET))

    def loss(self, step: Step) -> Tensor:
        logits = step.target.logits.float()
        log_probabilities = logits.log_softmax(1)
        # The mean prediction in log space: a class that no image claims must not give log 0.
        log_mean = log_probabilities.logsumexp(0).log_softmax(0)
        information = _entropy(log_mean) - _entropy(log_probabilities).mean()
        return self.options.label_weight * known_cross_entropy(logits, self.labels[step.target_images]) - information


def _entropy(log_probabilities: Tensor) -> Tensor:
    return -(log_probabilities.exp() * log_probabilities).sum(-1)


def centroid_labels(features: Tensor, probabilities: Tensor) -> Tensor:
    """(T,). Two rounds of k-means by cosine on `features` (T, D), which start from `probabilities` (T, C).

    As in the authors' code, a 1 is appended to each feature, and a class that no image has gets no centroid.
    """
    points = F.normalize(F.pad(features, (0, 1), value=1), dim=1)
    memberships = probabilities
    for _ in range(2):
        present = memberships.argmax(1).bincount(minlength=probabilities.shape[1]) > 0
        cosines = points @ F.normalize(memberships.T @ points, dim=1).T
        labels = cosines.masked_fill(~present, -torch.inf).argmax(1)
        memberships = F.one_hot(labels, probabilities.shape[1]).float()
    return labels
