"""The batched memory against a plain loop."""

import random
from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional as F

from tcpl_plugin.nn.heads import memory_bank
from tcpl_plugin.nn.heads.base import HeadOutput, Step
from tcpl_plugin.nn.heads.memory import MemoryHead, MemoryOptions
from tcpl_plugin.utils.sampling import UNSET

CLASSES, WIDTH, RATE = 4, 5, 0.01


@dataclass
class Slot:
    key: torch.Tensor
    image: int
    age: int = 0

    def __post_init__(self):
        self.value = torch.ones((), dtype=torch.float64, requires_grad=True)
        self.adam = torch.optim.Adam([self.value], RATE)


class PlainMemory:
    def __init__(self, slots, neighbours):
        self.banks, self.neighbours = [[None] * slots for _ in range(CLASSES)], neighbours

    def filled(self):
        return [slot for bank in self.banks for slot in bank if slot]

    def read(self, query, label, without=None):
        slots = [slot for slot in self.banks[label] if slot and slot.image != without]
        similar = [((F.cosine_similarity(query, slot.key, dim=0).item() + 1) / 2, slot) for slot in slots]
        return sorted(similar, key=lambda pair: -pair[0])[: self.neighbours]

    def score(self, query, label, without=None):
        nearest = self.read(query, label, without)
        return sum((s * slot.value / len(nearest) for s, slot in nearest), torch.zeros((), requires_grad=True))

    def learn(self, source, labels, images):
        loss = 0
        for logits, query, label, image in zip(source.logits, source.features, labels, images, strict=True):
            wrong = max((c for c in range(CLASSES) if c != label), key=lambda c: logits[c])
            lead = self.score(query, label, image) - self.score(query, wrong, image)
            loss += torch.log(1 + torch.exp(-40 * lead.double())) / len(labels)
        for slot in self.filled():
            slot.value.grad = torch.zeros_like(slot.value)
        loss.backward()
        for slot in self.filled():
            slot.adam.step()
        return loss.item()

    def age(self, target):
        for slot in self.filled():
            slot.age += 1
        for logits, query in zip(target.logits, target.features, strict=True):
            for _, slot in self.read(query, logits.argmax()):
                slot.age = 0

    def write(self, keys, labels, images):
        written = set()
        for key, label, image in zip(keys, labels, images, strict=True):
            if image in written:
                continue
            written.add(image)
            bank = self.banks[label]
            if own := [slot for slot in bank if slot and slot.image == image]:
                own[0].key = key
            elif None in bank:
                bank[bank.index(None)] = Slot(key, image)
            elif free := [place for place, slot in enumerate(bank) if slot.image not in images]:
                bank[max(free, key=lambda place: bank[place].age)] = Slot(key, image)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("slots", "neighbours", "batch"), [(3, 2, 12), (6, 4, 4), (40, 3, 6), (2, 5, 5)])
def test_reading_learning_ageing_and_replacement(seed, slots, neighbours, batch, monkeypatch):
    monkeypatch.setattr(memory_bank, "FEW_CLASSES", CLASSES if seed % 2 else 0)
    chance = random.Random(seed)
    torch.manual_seed(seed)
    # One class floods every batch, one has a single image, and one stays empty.
    label_of = [0] * 24 + [1] * 8 + [2]
    head = MemoryHead(WIDTH, CLASSES, MemoryOptions(width=WIDTH, slots=slots, neighbours=neighbours, value_lr=RATE))
    plain = PlainMemory(slots, neighbours)
    for _ in range(20):
        source, target = (HeadOutput(torch.randn(batch, CLASSES), torch.randn(batch, WIDTH)) for _ in range(2))
        expected = [[plain.score(query, label).item() for label in range(CLASSES)] for query in target.features]
        torch.testing.assert_close(head.scores(target), torch.tensor(expected), atol=1e-4, rtol=0)

        images = chance.choices(range(len(label_of)), k=batch)
        labels = [label_of[image] for image in images]
        logged = head.observe(Step(source, torch.tensor(labels), torch.tensor(images), target))
        assert logged["memory"].item() == pytest.approx(plain.learn(source, labels, images), abs=1e-4)
        plain.age(target)
        plain.write(source.features, labels, images)

        assert head.bank.images.tolist() == [[slot.image if slot else UNSET for slot in b] for b in plain.banks]
        filled = head.bank.images != UNSET
        assert head.bank.ages[filled].tolist() == [slot.age for slot in plain.filled()]
        assert head.bank.values[filled].tolist() == pytest.approx([s.value.item() for s in plain.filled()], abs=1e-4)
        torch.testing.assert_close(head.bank.keys[filled], F.normalize(torch.stack([s.key for s in plain.filled()])))


def test_equally_similar_slots_are_read_in_order():
    bank = memory_bank.MemoryBank(num_classes=1, slots=40, width=WIDTH, neighbours=4)
    similarities = torch.full((1, 40), 0.5).index_fill(1, torch.tensor([30]), 0.5 + 2**-24)
    assert bank.read(similarities).slots.tolist() == [[30, 0, 1, 2]]
