"""Labelers: features in, pseudo-labels out."""

from tcpl_plugin.labelers.clustering import clustering
from tcpl_plugin.labelers.committee import committee
from tcpl_plugin.labelers.probe import fit_probe
from tcpl_plugin.labelers.propagation import label_propagation, source_only
from tcpl_plugin.labelers.proposal import AUTO, LABELERS, Labeler, Proposal, propose, pseudo_label
from tcpl_plugin.labelers.spl import selective_pseudo_labeling

__all__ = [
    "AUTO",
    "LABELERS",
    "Labeler",
    "Proposal",
    "clustering",
    "committee",
    "fit_probe",
    "label_propagation",
    "propose",
    "pseudo_label",
    "selective_pseudo_labeling",
    "source_only",
]
