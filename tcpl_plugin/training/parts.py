"""From a configuration to the loss terms, the callbacks and the label store that it names, for every door."""

from tcpl_plugin.config.settings import Config
from tcpl_plugin.heads import Head
from tcpl_plugin.labelers.committee import CRITERIA
from tcpl_plugin.labelers.store import LabelStore
from tcpl_plugin.losses import LOSSES, Loss
from tcpl_plugin.losses.base import LossOptions
from tcpl_plugin.losses.cross_entropy import PseudoLabelCrossEntropy
from tcpl_plugin.losses.tsallis import Tsallis
from tcpl_plugin.training.callbacks import Projection
from tcpl_plugin.training.labelling import CONSENSUS_REFRESHES, Committee, Consensus, Knowledge
from tcpl_plugin.training.training import Callback


def alignment_terms(config: Config, head: Head) -> dict[str, Loss]:
    """In the log, one alone is called `alignment`."""
    terms = {
        name: LOSSES[name](head.features_dim, head.num_classes, config.section(name)) for name in config.alignments
    }
    return {"alignment": terms[config.alignments[0]]} if len(terms) == 1 else terms


def self_training_terms(config: Config, head: Head) -> dict[str, Loss]:
    if not config.pseudo_labels:
        return {}
    shape, weight = (head.features_dim, head.num_classes), LossOptions(trade_off=config.committee.weight)
    terms: dict[str, Loss] = {"pseudo_label": PseudoLabelCrossEntropy(*shape, weight)}
    return terms | ({"tsallis": Tsallis(*shape, config.tsallis)} if config.uses_committee else {})


def label_store(config: Config, target_size: int, num_classes: int) -> LabelStore:
    by_committee = config.uses_committee
    return LabelStore(target_size, num_classes, by_committee and config.committee.balanced, CRITERIA * by_committee)


def own_callbacks(config: Config, knowledge: Knowledge | None = None) -> list[Callback]:
    knowledge, refreshes = knowledge or Knowledge(), config.committee.refreshes or CONSENSUS_REFRESHES
    consensus = Consensus(
        knowledge,
        teaches=config.pseudo_labels and not config.uses_committee,
        refreshes=None if config.freeze_backbone or knowledge.is_stored else refreshes,
        pretrained=config.starts_trained or config.freeze_backbone,
        unknown=config.unknown,
    )
    return [consensus, *[Committee(config.committee)] * config.uses_committee, Projection()]
