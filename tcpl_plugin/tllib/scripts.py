"""Which of tllib's scripts can take our classifiers, and why the others cannot."""

import ast

from tcpl_plugin.utils.errors import TcplError

CLASSIFIER_NAMES = ("ImageClassifier", "Classifier")
MDD = "tllib.alignment.mdd"
STAND_INS = {
    *(f"tllib.alignment.{name}" for name in ("dann", "cdan", "dan", "jan", "bsp", "mdd")),
    "tllib.normalization.afn",
    "tllib.reweight.iwan",
    "tllib.self_training.mcc",
    "tllib.modules.classifier",
}
"""The modules whose classifier we can stand in for."""
OTHER_CLASSIFIERS = {
    "tllib.alignment.adda": "it trains a second copy of its classifier on the target",
    "tllib.alignment.osbp": "its classifier learns a class for the unknown, through a gradient reversal of its own",
}
OWN_VIEWS = "it makes its own views of the target"
DATASET_ARGUMENTS, DATASET_RESULTS = 6, 6


def refusal(script_name: str, reason: str) -> TcplError:
    return TcplError(
        f"{script_name} cannot take our options: {reason}. These can: dann.py, cdan.py, mdd.py, erm.py, dan.py, "
        "jan.py, afn.py, bsp.py, mcc.py, pada.py, iwan.py and copies of them. With no options, a script runs as it is."
    )


def foreign_classifier(module: str | None) -> str:
    return OTHER_CLASSIFIERS.get(module or "", "it does not build one of tllib's plain ImageClassifiers")


def obstacle(script: ast.Module) -> str | None:
    """What its text shows, before it imports or downloads anything."""
    nodes = list(ast.walk(script))
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(call := node.value, ast.Call) and _calls(call, "get_dataset"):
            if isinstance(results := node.targets[0], ast.Tuple) and len(results.elts) != DATASET_RESULTS:
                return "it does not read a source and a target as tllib's image classification scripts do"
            if len(call.args) > DATASET_ARGUMENTS or any(k.arg == "train_target_transform" for k in call.keywords):
                return OWN_VIEWS
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    origins = {name.asname or name.name: node.module for node in imports for name in node.names}
    for module in (origins.get(name) for name in CLASSIFIER_NAMES):
        if module in OTHER_CLASSIFIERS:
            return foreign_classifier(module)
    if not any(isinstance(node, ast.Name) and node.id in CLASSIFIER_NAMES for node in nodes):
        return foreign_classifier(None)
    if not any(isinstance(node, ast.Call) and _calls(node, "get_dataset") for node in nodes):
        return "it does not call utils.get_dataset"
    return None


def _calls(call: ast.Call, name: str) -> bool:
    return ast.unparse(call.func).rpartition(".")[2] == name
