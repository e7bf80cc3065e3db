"""Our default head in a loop of your own, with the loss of own_loss.py: python own_loop.py SOURCE TARGET OUT STEPS"""

import sys

import timm
import torch
from own_loss import Coral
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import tcpl_plugin
from tcpl_plugin.nn import HeadOutput

BATCH = 16
source_folder, target_folder, out, steps = *sys.argv[1:4], int(sys.argv[4])
device = "cuda" if torch.cuda.is_available() else "cpu"

backbone = timm.create_model("resnet18.a1_in1k", pretrained=True)
val_transform = timm.data.create_transform(**timm.data.resolve_model_data_config(backbone))
transform = T.Compose([T.RandomHorizontalFlip(), val_transform])
source, target = ImageFolder(source_folder, transform), ImageFolder(target_folder, transform)

classifier = tcpl_plugin.DropInClassifier(backbone, len(source.classes)).to(device)
coral = Coral(classifier.features_dim, len(source.classes))
optimizer = torch.optim.AdamW(classifier.get_parameters(1e-3))
labeler = tcpl_plugin.PseudoLabeler(target, refreshes=1)
batches = classifier.attach(DataLoader(source, BATCH, shuffle=True, drop_last=True), val_transform, steps, labeler)

for target_images, _ in DataLoader(target, BATCH, sampler=RandomSampler(target, num_samples=steps * BATCH)):
    images, labels = next(batches)
    # The source batch comes first: that is how the classifier knows which rows the labels belong to.
    output = HeadOutput(*classifier(torch.cat([images, target_images]).to(device)))
    on_source, on_target = output.rows(0, BATCH), output.rows(BATCH, 2 * BATCH)
    loss = torch.nn.functional.cross_entropy(on_source.logits, labels.to(device)) + coral(on_source, on_target)
    optimizer.zero_grad()
    (loss + classifier.extra_loss()).backward()
    optimizer.step()

metrics = classifier.eval().save(out)  # a run, which `tcpl predict` and `tcpl explain` open
print("Verdict:", metrics["verdict"])
