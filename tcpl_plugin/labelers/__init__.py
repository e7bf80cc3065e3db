"""Labelers: features in, pseudo-labels out."""

from tcpl_plugin.utils.lazy import lazy_names

_MODULE_OF = {
    "clustering": "clusters",
    "committee": "committee_vote",
    "label_propagation": "propagation",
    "pseudo_label": "proposal",
    "selective_pseudo_labeling": "spl",
    "source_only": "propagation",
}
__all__ = list(_MODULE_OF)
__getattr__ = lazy_names(__name__, _MODULE_OF)
