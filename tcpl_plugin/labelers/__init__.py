"""Labelers: features in, pseudo-labels out."""

from tcpl_plugin.labelers.methods import LABELERS, Labeler
from tcpl_plugin.labelers.probe import fit_probe
from tcpl_plugin.labelers.proposal import AUTO, Proposal, propose, pseudo_label

__all__ = ["AUTO", "LABELERS", "Labeler", "Proposal", "fit_probe", "propose", "pseudo_label"]
