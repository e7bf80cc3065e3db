"""The ways to self-train in someone else's loop. Each names a target and settings, for a classifier's `attach`."""

from typing import Any

from tcpl_plugin.config.settings import build_config, flattened
from tcpl_plugin.labelers import AUTO
from tcpl_plugin.utils.errors import TcplError


class PseudoLabeler:
    """Self-training on the labels that a labeler gives the target's features. The target's own labels are not used.

    Args:
        target_dataset: Any Dataset of images or of (image, label) pairs.
        labeler: "auto", which is our default, or the name of any other registered labeler.
        class_shares: "even" if you know that the target has every class in about equal numbers.
        **options: `refreshes`, how often the target is labelled again, and `weight`, that of the loss. `augment`
            takes a recipe's section of that name as a dictionary. By default, the views that are trained on are
            mirrored only if the dataset's own transform mirrors.

    Example:
        labeler = tcpl_plugin.PseudoLabeler(target_dataset)
        batches = classifier.attach(source_loader, val_transform, 3000, labeler)
    """

    def __init__(self, target_dataset: Any, labeler: str = AUTO, class_shares: str = "unknown", **options: Any) -> None:
        sections = {name: options.pop(name, {}) for name in ("tsallis", "augment")}
        if labeler != "committee" and (unused := [*options.keys() - {"refreshes", "weight"}, *sections["tsallis"]]):
            raise TcplError(
                f"The labeler '{labeler}' has no option '{unused[0]}'. TCPL's own are ConsistencyPseudoLabeler's."
            )
        self.target = target_dataset
        self.settings = flattened({"labeler": labeler, "class_shares": class_shares, "committee": options, **sections})
        build_config(self.settings)


class ConsistencyPseudoLabeler(PseudoLabeler):
    """TCPL's pseudo-labels: the model's own answers, where a committee of strongly augmented views bears them out.

    Its three criteria are confidence, agreement of the predictions, and agreement of the nearest prototypes.

    Args:
        target_dataset: Any Dataset of images or of (image, label) pairs.
        labeler: Always "committee".
        class_shares: "even" adds what pushes towards even classes: balanced draws and Tsallis entropy.
        **options: A recipe's `committee` keys, such as `threshold`, `views` and `balanced`. `tsallis` and `augment`
            take their sections as dictionaries.

    Example:
        labeler = tcpl_plugin.ConsistencyPseudoLabeler(target_dataset, threshold=0.97)
    """

    def __init__(
        self, target_dataset: Any, labeler: str = "committee", class_shares: str = "unknown", **options: Any
    ) -> None:
        if labeler != "committee":
            raise TcplError("This class is TCPL's committee. For our default labeler or another, use PseudoLabeler.")
        super().__init__(target_dataset, labeler, class_shares, **options)
