"""The prototype head in a loop of your own, with the loss of own_loss.py: python own_loop.py SOURCE TARGET OUT STEPS"""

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
size, mean, std = (backbone.pretrained_cfg[key] for key in ("input_size", "mean", "std"))
val_transform = T.Compose([T.Resize(size[1:]), T.ToTensor(), T.Normalize(mean, std)])
transform = T.Compose([T.RandomHorizontalFlip(), val_transform])
source, target = ImageFolder(source_folder, transform), ImageFolder(target_folder, transform)

classifier = tcpl_plugin.PrototypeClassifier(backbone, len(source.classes)).to(device)
coral = Coral(classifier.features_dim, len(source.classes))
optimizer = torch.optim.AdamW(classifier.get_parameters(1e-3))
labeler = tcpl_plugin.ConsistencyPseudoLabeler(target, refreshes=1)
batches = classifier.attach(DataLoader(source, BATCH, shuffle=True, drop_last=True), val_transform, steps, labeler)

for target_images, _ in DataLoader(target, BATCH, sampler=RandomSampler(target, num_samples=steps * BATCH)):
    images, labels = next(batches)
    output = HeadOutput(*classifier(torch.cat([images, target_images]).to(device)))
    on_source, on_target = output.rows(0, BATCH), output.rows(BATCH, 2 * BATCH)
    loss = torch.nn.functional.cross_entropy(on_source.logits, labels.to(device)) + coral(on_source, on_target)
    optimizer.zero_grad()
    (loss + classifier.extra_loss()).backward()
    optimizer.step()

print("Verdict:", classifier.eval().save(out)["verdict"])
