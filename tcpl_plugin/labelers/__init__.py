"""Labelers: features in, pseudo-labels out."""

from tcpl_plugin.utils import lazy_names

_MODULE_OF = {
    "clustering": "clusters",
    "committee": "baselines",
    "label_propagation": "clusters",
    "pseudo_label": "proposal",
    "selective_pseudo_labeling": "baselines",
    "source_only": "clusters",
}
__all__ = list(_MODULE_OF)
__getattr__ = lazy_names(__name__, _MODULE_OF)
