"""Training on Datasets of arrays, here scikit-learn's digits and a faded copy of them: python own_dataset.py OUT"""

import sys

import numpy as np
from sklearn.datasets import load_digits
from torch.utils.data import Dataset, Subset

import tcpl_plugin


class Digits(Dataset):
    def __init__(self, paper: int, ink: int) -> None:
        digits = load_digits()
        self.images, self.labels = (paper + (ink - paper) * digits.images / 16).astype(np.uint8), digits.target

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.images[index], int(self.labels[index])


source, target = Subset(Digits(paper=0, ink=255), range(400)), Subset(Digits(paper=70, ink=180), range(400, 700))
metrics = tcpl_plugin.train(source, target, out=sys.argv[1], recipe="demo", steps=300)
print(f"Measured: {metrics['target_accuracy']:.0f}%.")
