"""The parts in a user's own loop, with no `attach`: whatever works around a plain module works around them."""

import copy
import functools
import subprocess
import sys

import pytest
import timm
import torch
import yaml
from loops import TRANSFORM, build
from plain_loop import accuracy, answers, classifier_of, digits, one_of_two_ranks, step_loss, train
from processes import side_by_side
from synthetic import differing
from timm.utils import ModelEmaV2, ModelEmaV3
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, SubsetRandomSampler
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import tcpl_plugin
from tcpl_plugin import ConsistencyPseudoLabeler, TcplError, load
from tcpl_plugin.config import recipes

HEADS = ["PrototypeClassifier", "MemoryBankClassifier", "DropInClassifier"]
KINDS = [*HEADS, "PrototypeMDDClassifier", "MemoryBankMDDClassifier", "theirs"]
STEPS, LONG = 300, 700


def a_batch(start=0):
    (source, labels), (target, _) = digits()
    return source[start : start + 20], labels[start : start + 20], target[start : start + 20]


@functools.cache
def mean_accuracy(kind, has_labeler, seeds, left_out):
    """Of CDAN. Without the labeler it gets half as many steps again, since ours cost more."""
    source, target = ((images[labels != left_out], labels[labels != left_out]) for images, labels in digits())
    total = 0
    for seed in range(seeds):
        classifier = classifier_of(kind, seed=seed)
        labeler = ConsistencyPseudoLabeler() if has_labeler else None
        train(classifier, labeler, source, target[0], LONG if has_labeler else LONG * 3 // 2, seed=seed)
        if kind != "theirs":
            classifier.project([source])
        if has_labeler:
            counts = [count for digit, count in enumerate(labeler.accepted_counts(10)) if digit != left_out]
            assert 0 < min(counts) <= max(counts) < sum(counts) / 4
        total += accuracy(classifier, *target)
    return total / seeds


# Rounding decides whether a run swaps the sevens with the nines, so all ten digits need more seeds than is quick.
@pytest.mark.parametrize(("seeds", "left_out"), [(2, 7), pytest.param(5, -1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("kind", "rival"),
    [("MemoryBankClassifier", "theirs"), ("theirs", "theirs"), ("PrototypeClassifier", "PrototypeClassifier")],
)
def test_the_labeler_beats_the_loop_without_it_on_a_real_shift(kind, rival, seeds, left_out):
    assert mean_accuracy(kind, True, seeds, left_out) > mean_accuracy(rival, False, seeds, left_out) + 5


def test_a_lopsided_target_is_not_made_even():
    source, (images, labels) = digits()
    kept = (labels < 3) | (torch.arange(len(labels)) % 12 == 0)
    classifier = train(classifier_of("PrototypeClassifier"), ConsistencyPseudoLabeler(), source, images[kept], STEPS)
    share = float((answers(classifier, images[kept]) < 3).float().mean())
    assert share > (float((labels[kept] < 3).float().mean()) + 0.3) / 2  # nearer to the truth than to even classes


def test_a_users_loss_trains_the_prototypes():
    classifier, (x_s, labels_s, _) = classifier_of("PrototypeClassifier"), a_batch()
    y, _ = classifier(x_s)
    torch.nn.functional.cross_entropy(y, labels_s).backward()
    assert classifier.head.prototypes.grad.norm(dim=2).min() > 0
    for layer in classifier.modules():
        layer.training = isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)
    torch.testing.assert_close(classifier(x_s), y)


@pytest.mark.parametrize("kind", KINDS)
def test_state_keeps_its_keys_and_shapes_and_a_copy_goes_on_alike(kind):
    classifier, labeler = classifier_of(kind), ConsistencyPseudoLabeler()
    labeler.interval = 2
    both = torch.nn.ModuleList([classifier, labeler])
    shapes, twins = {key: value.shape for key, value in both.state_dict().items()}, copy.deepcopy(both)
    train(classifier, labeler, digits()[0], digits()[1][0], 5)
    if kind != "theirs":
        classifier.project([digits()[0]])
    assert {key: value.shape for key, value in both.state_dict().items()} == shapes
    twins.load_state_dict(both.state_dict())
    losses = []
    for model, its_labeler in (both, twins):
        torch.manual_seed(0)  # for dropout
        losses.append(step_loss(model.train(), its_labeler, None, *a_batch()))
    assert losses[0] == losses[1]
    assert differing(both.state_dict(), twins.state_dict()) == []


@pytest.mark.parametrize("kind", HEADS)
def test_mean_teachers_answer_as_their_student_does(kind):
    source, classifier = digits()[0], classifier_of(kind)
    of_parameters = copy.deepcopy(classifier)
    averaged = AveragedModel(classifier, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    emas = [ModelEmaV2(classifier, 0.5), ModelEmaV3(classifier, 0.5)]

    def update():
        averaged.update_parameters(classifier)
        for ema in emas:
            ema.update(classifier)

    train(classifier, ConsistencyPseudoLabeler(), source, source[0], 150, after_step=update)
    for theirs, ours in zip(of_parameters.parameters(), classifier.parameters(), strict=True):
        theirs.data.copy_(ours)
    torch.optim.swa_utils.update_bn([source[0][::3]], of_parameters)
    least = accuracy(classifier, *source) - 10
    assert least > 60
    for teacher in [of_parameters, averaged.module, *(ema.module for ema in emas)]:
        assert accuracy(teacher, *source) > least
    classifier.project([source])
    update()


@pytest.mark.parametrize("options", [{}, {"recipe": "tcpl-paper"}, {"recipe": "idc-paper"}], ids=str)
def test_two_forward_passes_and_one_backward_pass_give_the_sum_of_the_gradients(options):
    gradients = []
    for together in (False, True):
        classifier, labeler = classifier_of("DropInClassifier", **options), ConsistencyPseudoLabeler()
        labeler.interval = 1
        losses = (step_loss(classifier, labeler, None, *a_batch(start)) for start in (0, 20))
        for loss in [sum(losses)] if together else losses:
            loss.backward()
        gradients.append([weight.grad for weight in classifier.parameters()])
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["PrototypeClassifier", "MemoryBankMDDClassifier"])
def test_under_autocast(kind, dtype, device):
    classifier, labeler = classifier_of(kind).to(device), ConsistencyPseudoLabeler()
    labeler.interval = 1
    for start in (0, 20):
        with torch.autocast(device, dtype):
            loss = step_loss(classifier, labeler, None, *(part.to(device) for part in a_batch(start)))
        loss.backward()
    assert loss.dtype == torch.float32
    assert all(weight.grad.isfinite().all() for weight in classifier.parameters())
    assert sum(labeler.accepted_counts(10)) > 0


def test_strong_views_leave_no_trace_in_batch_norm():
    plain, labelled = (classifier_of("theirs") for _ in range(2))
    step_loss(plain, None, None, *a_batch())
    step_loss(labelled, ConsistencyPseudoLabeler(source_share=0), None, *a_batch())
    assert differing(plain.state_dict(), labelled.state_dict()) == []


@pytest.mark.parametrize("kind", HEADS)
def test_after_project_it_explains_and_saves_through_a_random_transform(kind, source, target, tmp_path):
    crop = [T.Resize((20, 20)), T.RandomResizedCrop(16), T.RandomHorizontalFlip(), *TRANSFORM.transforms[1:]]
    classifier = build(kind)
    with pytest.raises(TcplError, match="Call `project` or `attach` first"):
        classifier.explain(target)
    classifier.project(DataLoader(ImageFolder(source, T.Compose(crop)), 8, shuffle=True, drop_last=True))
    classifier.save(tmp_path / "run")
    run = load(tmp_path / "run")
    images = torch.stack([run.transform(file) for file in sorted(target.glob("*/*"))])
    torch.testing.assert_close(run.model(images), classifier.eval()(images), atol=1e-3, rtol=0)
    assert (run.transform.resize, run.transform.size) == (20, 16)
    for why in classifier.explain(target / "mug"):
        assert {term.origin.parent.name for term in why.evidence} == {why.label}


@pytest.mark.parametrize("call", ["project", "attach"])
def test_images_that_a_sampler_holds_out_never_become_evidence(source, call):
    dataset, classifier = ImageFolder(source, TRANSFORM), build("MemoryBankClassifier")
    loader = DataLoader(dataset, 4, sampler=SubsetRandomSampler(kept := range(0, len(dataset), 2)))
    if call == "attach":
        classifier(next(classifier.attach(loader, TRANSFORM, 1))[0])[0].sum().backward()
    classifier.project(loader)
    cited = {str(term.origin) for why in classifier.explain(source) for term in why.evidence}
    assert cited == {dataset.samples[index][0] for index in kept}


def test_a_saved_loop_claims_no_method_that_it_could_not_see(source, tmp_path):
    (classifier := build("PrototypeClassifier")).project(DataLoader(ImageFolder(source, TRANSFORM)))
    assert classifier.save(tmp_path / "run")["steps"] is None
    assert not yaml.safe_load((tmp_path / "run" / "config.yaml").read_bytes()).keys() & {"pseudo_labels", "alignment"}


def test_a_last_target_batch_of_one_image_trains():
    classifier, (x_s, labels_s, x_t) = classifier_of("MemoryBankClassifier"), a_batch()
    y, f = classifier(torch.cat([x_s, x_t[:1]]))
    ConsistencyPseudoLabeler()(classifier, x_t[:1], y[-1:], f[-1:], f[:-1], labels_s)[0].backward()
    assert 0 < classifier.head.bottleneck[0].weight.grad.norm() < torch.inf
    assert all(layer.training for layer in classifier.modules())


def test_a_function_of_a_transformers_tokens_pools_them_and_is_saved(source, tmp_path):
    network = timm.create_model("test_vit")
    classifier = build("MemoryBankClassifier", backbone=network, pool_layer=lambda tokens: tokens[:, 0]).eval()
    transform = T.Compose([T.Resize((160, 160)), *TRANSFORM.transforms[1:]])
    images = torch.stack([image for image, _ in ImageFolder(source, transform)][:3])
    expected = classifier.head.bottleneck(network.forward_features(images)[:, 0])
    torch.testing.assert_close(classifier.outputs(images).features, expected)
    classifier.project(DataLoader(ImageFolder(source, transform)))
    classifier.save(tmp_path / "run")
    torch.testing.assert_close(load(tmp_path / "run").model(images), classifier(images), atol=1e-3, rtol=0)


def test_the_papers_settings_are_those_of_their_recipes():
    tcpl, idc = (recipes.resolve(name) for name in ("tcpl-paper", "idc-paper"))
    assert classifier_of("PrototypeClassifier", recipe="tcpl-paper").head.options == tcpl.prototype
    memory = tcpl_plugin.MemoryBankClassifier(classifier_of("theirs").backbone, 10, recipe="idc-paper")
    assert memory.head.options.model_dump() == idc.memory.model_dump()
    labeler = ConsistencyPseudoLabeler(recipe="tcpl-paper")
    assert (labeler.options, labeler.tsallis) == (tcpl.committee, tcpl.tsallis)
    with pytest.raises(TcplError, match="idc-paper has the memory head"):
        classifier_of("PrototypeClassifier", recipe="idc-paper")


@pytest.mark.parametrize("recipe", ["tcpl-paper", "idc-paper"])
def test_the_papers_settings_train_at_a_high_rate(recipe):
    (source, target), classifier = digits(), classifier_of("DropInClassifier", recipe=recipe)
    labeler = ConsistencyPseudoLabeler(recipe=recipe) if recipe == "tcpl-paper" else None
    assert accuracy(train(classifier, labeler, source, target[0], 80), *source) > 80


def test_the_wrong_second_output_of_mdd_is_named():
    classifier, (x_s, labels_s, x_t) = classifier_of("MemoryBankMDDClassifier"), a_batch()
    y, y_adv = classifier(x_s)
    with pytest.raises(TcplError, match="return_features=True"):
        classifier.extra_loss(y, y_adv, labels_s)
    with pytest.raises(TcplError, match="return_features=True"):
        ConsistencyPseudoLabeler()(classifier, x_t, y, y_adv, y_adv, labels_s)


def test_the_parts_load_little_of_the_package():
    program = """
import sys
from tcpl_plugin import ConsistencyPseudoLabeler, MemoryBankClassifier, PrototypeClassifier, nn
assert nn.PrototypeClassifier is PrototypeClassifier and nn.ConsistencyPseudoLabeler is ConsistencyPseudoLabeler
ours = [module for name, module in sys.modules.items() if name.startswith("tcpl_plugin")]
print(sum(len(open(module.__file__, "rb").readlines()) for module in ours))"""
    assert int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout) < 3500


def test_two_ranks_keep_one_model_one_bank_and_one_queue(tmp_path):
    side_by_side(one_of_two_ranks, 2, tmp_path)
    for kind in HEADS[:2]:
        first, second = (torch.load(tmp_path / f"{kind}-{rank}.pt") for rank in range(2))
        assert differing(first, second) == []
    assert first["head.bank.keys"].any(2).sum() == 2 * 4 * 8
