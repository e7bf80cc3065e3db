"""From a configuration to the loss terms and the callbacks that it names, for every door."""

from tcpl_plugin.config import Config
from tcpl_plugin.engine.callbacks import Committee, Projection
from tcpl_plugin.engine.training import Callback
from tcpl_plugin.heads import Head
from tcpl_plugin.losses import LOSSES, Loss
from tcpl_plugin.losses.base import LossOptions
from tcpl_plugin.losses.cross_entropy import PseudoLabelCrossEntropy
from tcpl_plugin.losses.tsallis import Tsallis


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
    return {"pseudo_label": PseudoLabelCrossEntropy(*shape, weight), "tsallis": Tsallis(*shape, config.tsallis)}


def own_callbacks(config: Config) -> list[Callback]:
    return [*[Committee(config.committee)] * config.pseudo_labels, Projection()]
