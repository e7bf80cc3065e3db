"""Fine-tune a ResNet-18 with timm alone, as a user would have before meeting this package, and save it as a folder.

python benchmarks/own_model_finetune.py DATA/aerial/rsscn --out rsscn-resnet18
"""

import argparse
from pathlib import Path

import timm
import torch
from timm.models._hub import save_for_hf
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    torch.manual_seed(arguments.seed)
    images = ImageFolder(arguments.source)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(images.classes))
    model = model.to(memory_format=torch.channels_last)
    config = timm.data.resolve_data_config({}, model=model)
    images.transform = timm.data.create_transform(**config, is_training=True, scale=(0.35, 1))
    loader = DataLoader(images, 16, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=arguments.epochs * len(loader))
    for epoch in range(arguments.epochs):
        total = 0.0
        for batch, labels in loader:
            loss = F.cross_entropy(model(batch.contiguous(memory_format=torch.channels_last)), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"epoch {epoch + 1}: loss {total / len(loader):.3f}", flush=True)
    model = model.to(memory_format=torch.contiguous_format)
    save_for_hf(model, arguments.out, model_config={"label_names": images.classes}, safe_serialization=True)


if __name__ == "__main__":
    main()
