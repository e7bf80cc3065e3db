"""`--fast` gives a script the batches that its own transform would, in distribution."""

import copy

import pytest
import torch
from scipy.stats import ks_2samp
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from tcpl_plugin.data.views import weak_view
from tcpl_plugin.nn.augment import AugmentOptions
from tcpl_plugin.tllib.batches import FastLoader, speed_up_discriminator
from tcpl_plugin.tllib.datasets import LoopDataset

ENDING = [T.ToTensor(), T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])]


class ResizeImage:
    size = 20, 20

    def __call__(self, image):
        return image.resize(self.size)


def loaders(folder, *steps):
    stock = DataLoader(ImageFolder(folder, T.Compose([ResizeImage(), *steps, *ENDING])), 7)
    read = LoopDataset(stock.dataset, "source", T.Compose([ResizeImage(), *ENDING]))
    return stock, FastLoader.of(stock, read, torch.device("cpu"), 1, {})


@pytest.mark.parametrize("steps", [[], [T.CenterCrop(16)]])
def test_without_random_steps_the_batches_are_the_scripts(source, steps):
    stock, fast = loaders(source, *steps)
    assert len(stock) == len(fast)
    torch.testing.assert_close(list(fast), list(stock), atol=1e-5, rtol=0)


@pytest.mark.parametrize("step", [T.ColorJitter(0.1), T.RandomHorizontalFlip(0.9), T.RandomCrop(16, padding=2)])
def test_a_transform_that_we_do_not_know_stays_the_scripts(source, step):
    assert loaders(source, step)[1] is None


def test_random_crops_and_flips_are_whole_pixels_of_the_image(source):
    whole = next(iter(loaders(source)[0]))[0][0]
    crops = [whole[:, top : top + 18, left : left + 18] for top in range(3) for left in range(3)]
    crops = torch.stack([*crops, *(crop.flip(2) for crop in crops)])
    fast = loaders(source, T.RandomCrop(18), T.RandomHorizontalFlip())[1]
    views = fast.batch(torch.zeros(300, dtype=torch.long), torch.Generator().manual_seed(0))[0]
    distance, which = (views[:, None] - crops).abs().amax((2, 3, 4)).min(1)
    assert distance.max() < 1e-4
    assert len(which.unique()) == 18


@pytest.mark.parametrize(("scale", "ratio"), [((0.08, 1), (3 / 4, 4 / 3)), ((0.5, 0.9), (0.4, 1.1))])
def test_resized_crops_have_torchvisions_distribution(scale, ratio):
    ramp = torch.arange(256, dtype=torch.uint8).expand(256, -1)  # a pixel's value is its column, or its row
    image = torch.stack([ramp, ramp.T])
    options = AugmentOptions(min_area=scale[0], max_area=scale[1], aspect=ratio, flip=False)
    generator = torch.Generator().manual_seed(0)
    views = torch.cat([weak_view(image.expand(100, -1, -1, -1), 64, options, generator) for _ in range(20)]).float()
    spans = (views.amax((2, 3)) - views.amin((2, 3))) * 64 / 63
    ours = torch.cat([views.mean((2, 3)), spans], 1)
    torch.manual_seed(0)
    top, left, height, width = torch.tensor([T.RandomResizedCrop.get_params(image, scale, ratio) for _ in views]).T
    theirs = torch.stack([left + (width - 1) / 2, top + (height - 1) / 2, width, height], 1)
    assert ks_2samp(ours, theirs).pvalue.min() > 0.01


def test_a_discriminator_trains_in_bf16_and_its_sigmoid_does_not_saturate():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Sequential(nn.Linear(16, 1), nn.Sigmoid()))
    nn.init.constant_(plain[2][0].bias, 8)
    mixed, features = speed_up_discriminator(copy.deepcopy(plain), "bf16"), torch.randn(32, 8)
    assert not torch.equal(mixed[0](features), plain[0](features))
    torch.testing.assert_close(1 - mixed(features), 1 - plain(features), rtol=0.02, atol=0)
    assert mixed.state_dict().keys() == plain.state_dict().keys()
    assert torch.equal(mixed.eval()(features), plain(features))
