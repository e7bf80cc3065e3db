"""A small script with the contract of tllib's dann.py, so that the launcher is tested where there is no checkout."""

import argparse
import shutil

import torch
import utils
from tllib.alignment.dann import DomainAdversarialLoss, ImageClassifier
from tllib.utils.data import ForeverDataIterator
from tllib.utils.logger import CompleteLogger
from torch.optim import SGD
from torch.utils.data import DataLoader
from torchvision import transforms as T

device = torch.device("cpu")


def main(args):
    logger = CompleteLogger(args.log, args.phase)
    torch.manual_seed(args.seed)
    ending = [T.ToTensor(), T.Normalize([0.5], [0.5])]
    extra = [T.RandomHorizontalFlip(), *([T.ColorJitter(0.1)] if args.jitter else [])]
    transforms = [T.Compose([utils.ResizeImage(args.resize_size), *steps, *ending]) for steps in (extra, [])]
    *datasets, num_classes, _ = utils.get_dataset(args.data, args.root, args.source, args.target, *transforms)
    source, target = (
        ForeverDataIterator(DataLoader(dataset, args.batch_size, shuffle=True, drop_last=True))
        for dataset in datasets[:2]
    )
    val_loader, test_loader = (DataLoader(dataset, args.batch_size) for dataset in datasets[2:])
    pool_layer = (lambda tokens: tokens[:, 0]) if args.class_token else torch.nn.Identity() if args.no_pool else None
    backbone = utils.get_model(args.arch, pretrain=not args.scratch)
    classifier = ImageClassifier(backbone, num_classes, 16, pool_layer=pool_layer, finetune=not args.scratch)
    domain_adv = DomainAdversarialLoss(classifier.features_dim)
    groups = [*classifier.get_parameters(), {"params": domain_adv.parameters(), "lr": 1.0}]
    optimizer = SGD(groups, args.lr, momentum=0.9, weight_decay=1e-3, nesterov=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: args.lr / (1 + step / 10))
    classifier = torch.nn.DataParallel(classifier) if args.parallel else classifier
    best = 0
    for _ in range(args.epochs if args.phase == "train" else 0):
        train(source, target, classifier, domain_adv, optimizer, schedule, args)
        accuracy = utils.validate(val_loader, classifier, args, device)
        torch.save(classifier.state_dict(), logger.get_checkpoint_path("latest"))
        if accuracy > best:
            shutil.copy(logger.get_checkpoint_path("latest"), logger.get_checkpoint_path("best"))
        best = max(best, accuracy)
    classifier.load_state_dict(torch.load(logger.get_checkpoint_path("best")))
    utils.validate(test_loader, classifier, args, device)


def train(source, target, model, domain_adv, optimizer, schedule, args):
    for _ in range(args.iters_per_epoch):
        (x_s, labels_s), (x_t, _) = next(source), next(target)
        y, f = model.train()(torch.cat([x_s, x_t]))
        optimizer.zero_grad()
        (torch.nn.functional.cross_entropy(y.chunk(2)[0], labels_s) + domain_adv(*f.chunk(2))).backward()
        optimizer.step()
        schedule.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("root")
    for name in ("source", "target"):
        parser.add_argument(f"--{name}", nargs="+")
    defaults = {"data": "Lists", "arch": "test_resnet", "log": "log", "phase": "train", "val-resizing": "res."}
    defaults |= {"resize-size": 32, "batch-size": 6, "epochs": 3, "iters-per-epoch": 3, "seed": 0, "lr": 0.02}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    for name in ("scratch", "no-pool", "class-token", "parallel", "jitter"):
        parser.add_argument(f"--{name}", action="store_true")
    main(parser.parse_args())
