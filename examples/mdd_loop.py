"""MDD with TCPL's prototypes and the pseudo-labeler: python mdd_loop.py SOURCE TARGET OUT STEPS

SOURCE and TARGET are folders of class folders. The target's labels only score the finished run.
"""

import sys

import timm
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import tcpl_plugin
from tcpl_plugin.nn import disparity_loss

BATCH = 16
source_folder, target_folder, out, steps = *sys.argv[1:4], int(sys.argv[4])
device = "cuda" if torch.cuda.is_available() else "cpu"

backbone = timm.create_model("resnet18.tv_in1k", pretrained=True)
val_transform = timm.data.create_transform(**timm.data.resolve_model_data_config(backbone))
transform = T.Compose([T.RandomHorizontalFlip(), val_transform])
source, target = ImageFolder(source_folder, transform), ImageFolder(target_folder, transform)
source_loader, target_loader = (
    DataLoader(images, BATCH, sampler=RandomSampler(images, num_samples=steps * BATCH)) for images in (source, target)
)

classifier = tcpl_plugin.PrototypeMDDClassifier(backbone, len(source.classes)).to(device)
labeler = tcpl_plugin.ConsistencyPseudoLabeler()
optimizer = torch.optim.SGD(classifier.get_parameters(0.004), momentum=0.9, weight_decay=5e-4, nesterov=True)

for (x_s, labels_s), (x_t, _) in zip(source_loader, target_loader, strict=True):
    x_s, labels_s, x_t = x_s.to(device), labels_s.to(device), x_t.to(device)
    y, y_adv, f = classifier(torch.cat([labeler.augment_source(x_s), x_t]), return_features=True)
    (y_s, y_t), (y_s_adv, y_t_adv), (f_s, f_t) = y.chunk(2), y_adv.chunk(2), f.chunk(2)
    transfer_loss = disparity_loss(y_s, y_s_adv, y_t, y_t_adv, margin=4)  # or the negative of tllib's own
    classifier.step()
    pseudo_loss, mask, pseudo_labels = labeler(classifier, x_t, y_t, f_t, f_s, labels_s)
    loss = F.cross_entropy(y_s, labels_s) + transfer_loss + pseudo_loss + classifier.extra_loss(y_s, f_s, labels_s)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print("Accepted by class:", labeler.accepted_counts(len(source.classes)))
classifier.project(source_loader, target=target)
print("Accuracy:", classifier.save(out)["target_accuracy"])  # a run, which `tcpl predict` and `tcpl explain` open
