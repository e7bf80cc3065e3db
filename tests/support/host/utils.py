"""What adapt.py takes from its `utils`, under the names and with the arguments that tllib's has."""

import timm
import torch
from tllib.vision import datasets, models


class ResizeImage:
    def __init__(self, size):
        self.size = size, size

    def __call__(self, image):
        return image.resize(self.size)


def get_model(model_name, pretrain=True):
    if model_name in vars(models):
        return vars(models)[model_name](pretrained=pretrain)
    network = timm.create_model(model_name, pretrained=pretrain)
    network.out_features = network.get_classifier().in_features
    network.reset_classifier(0, "")
    return network


def get_dataset(dataset_name, root, source, target, train_source_transform, val_transform, train_target_transform=None):
    """A second target is the test split."""
    kind = vars(datasets)[dataset_name]
    trained_on = [kind(root, names[0], transform=train_source_transform) for names in (source, target)]
    validation = kind(root, target[0], transform=val_transform)
    test = kind(root, target[1], transform=val_transform) if target[1:] else validation
    return *trained_on, validation, test, len(validation.classes), validation.classes


@torch.no_grad()
def validate(loader, model, args, device):
    right = torch.cat([model.eval()(images).argmax(1) == labels for images, labels in loader])
    print(f" * Acc@1 {100 * right.float().mean():.3f}")
    return 100 * right.float().mean().item()
