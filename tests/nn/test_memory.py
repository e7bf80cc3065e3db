"""The batched memory against a plain loop."""

import random
from dataclasses import dataclass, replace

import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn import functional as F

from tcpl_plugin.nn import memory
from tcpl_plugin.nn.head import Examples, HeadOutput, Step
from tcpl_plugin.nn.memory import MemoryHead, MemoryOptions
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
            true, rival = (self.score(query, one, image).double() for one in (label, wrong))
            loss += ((true - 1) ** 2 + rival**2) / len(labels)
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
    monkeypatch.setattr(memory, "FEW_CLASSES", CLASSES if seed % 2 else 0)
    chance = random.Random(seed)
    torch.manual_seed(seed)
    # One class floods every batch, one has a single image, and one stays empty.
    label_of = [0] * 24 + [1] * 8 + [2]
    head = MemoryHead(
        WIDTH, CLASSES, MemoryOptions(width=WIDTH, slots=slots, neighbours=neighbours, values="learned", value_lr=RATE)
    )
    plain = PlainMemory(slots, neighbours)
    for _ in range(20):
        source, target = (HeadOutput(torch.randn(batch, CLASSES), torch.randn(batch, WIDTH)) for _ in range(2))
        expected = [[plain.score(query, label).item() for label in range(CLASSES)] for query in target.features]
        expected = torch.tensor(expected) if plain.filled() else target.logits / memory.SHARPNESS
        torch.testing.assert_close(head.scores(target), expected, atol=1e-4, rtol=0)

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
    bank = memory.MemoryBank(num_classes=1, slots=40, width=WIDTH, neighbours=4)
    similarities = torch.full((1, 40), 0.5).index_fill(1, torch.tensor([30]), 0.5 + 2**-24)
    assert bank.read(similarities, torch.tensor([0])).slots.tolist() == [[30, 0, 1, 2]]


def test_mislabelled_images_get_lower_values_and_cost_no_accuracy():
    torch.manual_seed(0)
    truth, centres = torch.arange(400) % 4, torch.randn(4, 32)
    source, target = (centres[truth] + 1.5 * torch.randn(400, 32) for _ in range(2))
    wrong, accuracies = torch.rand(400) < 0.2, {}
    labels = torch.where(wrong, (truth + torch.randint(1, 4, (400,))) % 4, truth)
    for values in ("learned", "support"):  # which are all alike until they have been trained
        head = MemoryHead(32, 4, MemoryOptions(width=32, values=values)).eval()
        head.bottleneck = torch.nn.Identity()
        head.project(Examples.of(source[..., None, None], labels))
        accuracies[values] = (head.scores(head(target[..., None, None])).argmax(1) == truth).float().mean()
    held = head.bank.images != UNSET
    assert roc_auc_score(~wrong[head.bank.images[held]], head.bank.values[held]) > 0.9
    assert accuracies["support"] >= accuracies["learned"]


def test_a_memory_encodes_only_what_it_holds_and_has_no_more_room_than_that():
    labels, encoded = torch.arange(5000) % 2, []
    examples = Examples.of(torch.randn(5000, 4, 1, 1), labels)
    counting = replace(examples, encode=lambda rows: encoded.append(len(rows)) or examples.encode(rows))
    MemoryHead(4, 2, MemoryOptions(slots=10)).eval().project(counting)
    assert encoded == [20]
    options = MemoryHead.sized_for(MemoryOptions(slots=512), torch.ones(345).long())
    assert MemoryHead(512, 345, options).bank.keys.nbytes < 2**21
    assert MemoryHead(512, 345).bank.keys.nbytes < 2**22
