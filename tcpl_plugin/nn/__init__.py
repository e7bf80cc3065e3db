"""The parts as plain torch modules: tensors in and out, with no trainer and no configuration.

TCPL's equations 1 to 4 are in `prototypes`, and `pseudo_labeler` applies equation 5. IDC's read and write are in
`memory`. `classifiers` puts a head behind tllib's contract.
"""

from tcpl_plugin.utils import lazy_names

_MODULE_OF = {
    "PrototypeClassifier": "classifiers",
    "PrototypeMDDClassifier": "classifiers",
    "MemoryBankClassifier": "classifiers",
    "MemoryBankMDDClassifier": "classifiers",
    "DropInClassifier": "classifiers",
    "DropInMDDClassifier": "classifiers",
    "ConsistencyPseudoLabeler": "pseudo_labeler",
    "PseudoLabeler": "pseudo_labeler",
    "PrototypeHead": "prototypes",
    "MemoryHead": "memory",
    "ExampleHead": "examples",
    "LinearHead": "linear",
    "Examples": "head",
    "Features": "head",
    "HeadOutput": "head",
    "Step": "head",
    "Cdan": "losses",
    "Dann": "losses",
    "Mcc": "losses",
    "Mdd": "losses",
    "disparity_loss": "losses",
    "Shot": "losses",
    "Tsallis": "losses",
}
__all__ = list(_MODULE_OF)
__getattr__ = lazy_names(__name__, _MODULE_OF)
