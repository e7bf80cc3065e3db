"""The parts as plain torch modules: tensors in and out, with no trainer and no configuration."""

from tcpl_plugin.utils.lazy import lazy_names

_MODULE_OF = {
    "PrototypeClassifier": "classifiers",
    "PrototypeMDDClassifier": "classifiers",
    "MemoryBankClassifier": "classifiers",
    "MemoryBankMDDClassifier": "classifiers",
    "DropInClassifier": "classifiers",
    "DropInMDDClassifier": "classifiers",
    "ConsistencyPseudoLabeler": "pseudo_labeler",
    "PseudoLabeler": "pseudo_labeler",
    "PrototypeHead": "heads.prototype",
    "MemoryHead": "heads.memory",
    "ExampleHead": "heads.examples",
    "LinearHead": "heads.linear",
    "Examples": "heads.evidence",
    "Features": "heads.base",
    "HeadOutput": "heads.base",
    "Step": "heads.base",
    "Cdan": "losses.cdan",
    "Dann": "losses.dann",
    "Mcc": "losses.mcc",
    "Mdd": "losses.mdd",
    "disparity_loss": "losses.mdd",
    "Shot": "losses.shot",
    "Tsallis": "losses.tsallis",
}
__all__ = list(_MODULE_OF)
__getattr__ = lazy_names(__name__, _MODULE_OF)
