"""The defences of ResNet-20 under attack: python benchmarks/defences.py PART...

gate       Square attacks through the gate, and what the gate costs
paper      OBSan's Table X: each sanitizer alone
adaptive   PGD that knows the sanitizer
baselines  ten published detectors
fuzz       guided and blind fuzzing
oracle     our baselines beside pytorch-ood's (pip install --no-deps pytorch-ood)
"""

import sys
import time

import numpy as np
from common import CACHE, DATA, TRAIN, heading, model_path, row, test_images

import nnarmor
from nnarmor.runtime.subject import open_subject

SEEDS = test_images("cifar10", slice(2000, 2100))


def hardened(name="default", **options):
    profile, path = CACHE / "defences.profile", CACHE / f"defences.{name}.onnx"
    source = {"data": TRAIN, "validation": test_images("cifar10", slice(2000)), "save_profile": profile}
    if not path.exists():
        source = {"profile": profile} if profile.exists() else source
        nnarmor.harden(model_path("resnet20"), false_alarm=0.02, **source, **options).save(path)
    return path


def square(title, model, attackers=("keep", "back"), **options):
    for attacker in attackers:
        runs = [
            nnarmor.attack(model, SEEDS, f"square:{radius},{attacker}", queries=queries, **options)
            for radius, queries in ((0.3, 50), (0.035, 500))
        ]
        row(title, attacker, *(f"{100 * run.success.value:.1f}" for run in runs))


def gate():
    heading("Square attacks that win, %", ["defence", "attacker", "0.3, 50 queries", "0.035, 500"])
    square("none", model_path("resnet20"), ["back"])
    square("sanitizer alone", hardened(), gate=True, memory=0)
    square("gate", hardened(), gate=True)
    x = test_images("cifar10", slice(2000, None))[0].transpose(0, 3, 1, 2).astype("float32", "C") / 255
    door = nnarmor.Gate(hardened(), seed=0)
    session = open_subject(hardened(), None).session(threads=1)
    times = []
    for image in x[:, None]:
        marks = [
            time.perf_counter(),
            session.run({"image": image}),
            time.perf_counter(),
            door.query(image),
            time.perf_counter(),
        ]
        times.append(np.diff(marks[::2]))
    print(f"\nclean queries: {door.counts}; refused {1 - door.counts['answered'] / len(x):.2%}")
    print(f"the gate's own time: {np.median([gated / plain - 1 for plain, gated in times]):.2f} inferences")


def paper():
    heading("OBSan's Table X", ["sanitizer", "attacker", "0.3, 50 queries", "0.035, 500"])
    for name in ("forward", "backward", "hybrid"):
        square(name, hardened(name, sanitizer=name), gate=True, memory=0)


def adaptive():
    heading("Adaptive PGD: wrong with no alarm, %", ["sanitizer", "2/255", "8/255"])
    for name, options in {
        "default": {},
        "thorough": {"thorough": True},
        "hybrid": {"sanitizer": "hybrid"},
    }.items():
        runs = [nnarmor.attack(hardened(name, **options), SEEDS, f"adaptive:{n}/255") for n in (2, 8)]
        row(name, *(f"{100 * run.success.value:.1f}" for run in runs))


def baselines():
    skipped = {"steel_textures": 200, "cifar100": 500}  # the default was designed on those
    anomalies = {name: np.load(DATA / "ood" / f"{name}.npz")["x"][first:] for name, first in skipped.items()}
    options = {
        "attack": ["pgd:8/255", "minimal", "broken"],
        "samples": 500,
        "baselines": True,
        "calibration": TRAIN,
    }
    found = nnarmor.evaluate(
        hardened(), test_images("cifar10", slice(2000, 6000)), anomalies=anomalies, **options
    )
    heading("Baselines", ["detector", "false alarms", *found.detected, "time"])
    for one in found.baselines:
        rates = one.false_alarm, *(rate.value for rate in one.detected.values())
        row(one.name, *(f"{100 * rate:.1f}" for rate in rates), f"{one.time:.2f}")


def fuzz():
    seeds, subject = test_images("cifar10", slice(200)), open_subject(model_path("resnet20"), None)
    session, feed = subject.session(), subject.noise(64)
    heading(
        "Fuzzing, 20,000 queries",
        ["search", "findings", "with no alarm", "coverage", "rate over the model's"],
    )
    for blind in (False, True):
        start = time.perf_counter()
        rate = 64 * len([session.run(feed) for _ in range(20)]) / (time.perf_counter() - start)
        f = nnarmor.fuzz(hardened(), seeds, queries=20_000, blind=blind)
        row(
            "blind" if blind else "guided",
            f.findings,
            f.silent,
            f"{f.coverage:.1%}",
            f"{f.queries_per_second / rate:.2f}",
        )


def oracle():
    from unittest import mock

    import torch
    from scipy.stats import spearmanr

    from nnarmor.evaluation.baselines.panel import Panel
    from nnarmor.runtime.torch_module import TorchModel

    missing = (
        "torchvision",
        *(
            f"torchvision.{part}"
            for part in (
                "datasets",
                "datasets.utils",
                "transforms",
                "transforms.functional",
                "models",
                "models.resnet",
                "io",
            )
        ),
    )
    sys.modules.update(dict.fromkeys(missing, mock.MagicMock()))  # its detectors do not use them
    from pytorch_ood import detector

    s = open_subject(model_path("resnet20"), None)
    images, feed = s.images(test_images("cifar10", slice(1000))), s.images(SEEDS).held(None, 0).feed
    panel, head = Panel(s, images, np.arange(1000), 0), s.layers[-1]
    features = torch.from_numpy(panel._see(images.held(None, 0).feed).features)
    labels = torch.from_numpy(images.labels)
    seen, module = panel._see(feed), TorchModel(s.model)
    z, logits = torch.from_numpy(seen.features), torch.from_numpy(seen.logits)
    w, b = (torch.tensor(s.constant(v)) for v in s.model.graph.node(head.name).inputs[1:])
    theirs = {
        "max softmax": detector.MaxSoftmax(None).predict_logits(logits.double()),
        "energy": detector.EnergyBased(None).predict_logits(logits),
        "Mahalanobis": detector.Mahalanobis(None).fit_features(features, labels).predict_features(z),
        "nearest neighbours": detector.KNN(None, k=1).fit_features(features, labels).predict_features(z),
        "ViM": detector.ViM(None, 32, w, b).fit_features(features, labels).predict_features(z),
        "ODIN": detector.ODIN(lambda x: module(x)[0].double(), eps=0.0012).predict(
            torch.from_numpy(feed["image"])
        ),
    }
    heading("Beside pytorch-ood", ["detector", "rank correlation"])
    for name, scores in theirs.items():
        row(name, f"{spearmanr(panel.scores[name](seen), scores.detach().numpy()).statistic:.4f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gate, paper, adaptive, baselines, fuzz, oracle)}
    if not sys.argv[1:] or set(sys.argv[1:]) - parts.keys():
        sys.exit(__doc__)
    for name in sys.argv[1:]:
        parts[name]()
