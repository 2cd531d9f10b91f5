"""Detection rates of every sanitizer on the CIFAR-10 models: python benchmarks/detection.py [MODEL...]

It leaves the hardened models in .cache/, where cost.py times them. ROWS in the environment is a
regular expression that chooses the sanitizers by their titles.
"""

import os
import re
import sys
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
from common import CACHE, DATA, MODELS, TRAIN, heading, model_path, row, test_images

import nnarmor
from nnarmor.attacks.attack import Target
from nnarmor.attacks.specs import parse_attack
from nnarmor.evaluation.metrics import auroc
from nnarmor.formats.models import load_model
from nnarmor.graph import walk
from nnarmor.graph.builder import Builder
from nnarmor.runtime.session import Session
from nnarmor.runtime.subject import SCORE, Subject

RATE = {"false_alarm": 0.02}
FLOAT = {
    "default": RATE,
    "--thorough": {**RATE, "thorough": True},
    "--prune 0.2": {**RATE, "prune": 0.2},
    "forward": {**RATE, "sanitizer": "forward"},
    "forward --prune 0.2": {**RATE, "sanitizer": "forward", "prune": 0.2},
    "backward": {**RATE, "sanitizer": "backward"},
    "backward --norm 2": {**RATE, "sanitizer": "backward", "norm": 2},
    "backward --norm inf": {**RATE, "sanitizer": "backward", "norm": "inf"},
    "backward --layers 3": {**RATE, "sanitizer": "backward", "layers": 3},
    "hybrid": {**RATE, "sanitizer": "hybrid"},
    "forward --tolerance 0.3": {"tolerance": 0.3},
    "backward --band 1,99.5": {"band": (1, 99.5)},
    "hybrid, both rules": {"tolerance": 0.3, "band": (1, 99.5)},
}
INT8 = {
    "--int8": {**RATE, "int8": True},
    "forward --int8 --prune 0.2": {**RATE, "sanitizer": "forward", "int8": True, "prune": 0.2},
    "hybrid --int8": {**RATE, "sanitizer": "hybrid", "int8": True},
}
DEEP = {"backward --layers all": {**RATE, "sanitizer": "backward", "layers": "all"}}
SEEDS = {"resnet20": 2000, "resnet56": 600, "densenet": 250}  # half as many for the long PGD
DEVELOPMENT = {"steel": 200, "CIFAR-100": 500}  # the first rows, on which the default was designed


def image_sets(name: str) -> dict[str, tuple[np.ndarray, np.ndarray | None]]:
    """Each set as the model takes it, with the labels where only a wrong answer counts."""
    subject = Subject(load_model(model_path(name)))
    target, clean = Target(subject), subject.images(test_images("cifar10", slice(2000, None)))
    sets = {"clean": (np.concatenate([batch.x for batch in clean.batches()]), None)}
    for spec in ("pgd:0.3", "pgd:8/255", "minimal", "broken"):
        attack, rows = parse_attack(spec), clean.spread(SEEDS[name] // (2 if spec == "pgd:0.3" else 1))
        made = [(one, one.won | (not attack.must_fool)) for one in attack.run(target, clean, rows, 0, spec)]
        labels = np.concatenate([one.labels[kept] for one, kept in made]) if attack.must_fool else None
        sets[spec] = np.concatenate([one.batch.x[kept] for one, kept in made]), labels
    for title, file in (("steel", "steel_textures"), ("CIFAR-100", "cifar100")):
        images = subject.images(DATA / "ood" / f"{file}.npz", labelled=False)
        sets[title] = np.concatenate([batch.x for batch in images.batches()]), None
    return sets


def harden_all(name: str, variants: dict[str, dict]) -> Iterable[ir.Model]:
    """The first variant is recorded, and the others reuse its profile."""
    profile = CACHE / f"{name}.profile"
    source = {"data": TRAIN, "validation": test_images("cifar10", slice(2000))}
    source |= {"save_profile": profile} if len(variants) > 1 else {}
    for title, options in variants.items():
        hardened = nnarmor.harden(model_path(name), **source, **options)
        hardened.save(CACHE / name / f"{title}.onnx")
        if hardened.int8:
            print(f"<!-- int8: {hardened.int8} -->")
        source = {"profile": profile}
        yield load_model(CACHE / name / f"{title}.onnx")


def joined(models: list[ir.Model]) -> tuple[Session, list[str]]:
    """One graph with every model's checks on the first model's layers, so that those run only once."""
    union, names = models[0].clone(), [SCORE]
    shared = {n: v for n, v in walk.values_by_name(union.graph).items() if not n.startswith("nnarmor")}
    for model in models[1:]:
        b = Builder(union, "variant")
        nodes = [n for n in model.graph if (n.name or "").startswith("nnarmor/")]
        inputs = {v for node in nodes for v in node.inputs if v and v.producer() not in nodes}
        twins = {v: shared.get(v.name) or b.constant(v.const_value.numpy(), v.dtype.numpy()) for v in inputs}
        names.append(b.copy(nodes, twins)[walk.values_by_name(model.graph)[SCORE]].name)
    return Session(union, None, ["logits", *names]), names


def report(name: str, variants: dict[str, dict], sets: dict) -> None:
    session, scores = joined(list(harden_all(name, variants)))
    found = {}
    for title, (x, labels) in sets.items():
        runs = [session.run({"image": x[i : i + 16]}) for i in range(0, len(x), 16)]
        outputs = {key: np.concatenate([run[key] for run in runs]) for key in runs[0]}
        counted = slice(None) if labels is None else outputs["logits"].argmax(1) != labels
        found[title] = {key: outputs[key][counted] for key in scores}
    for title, key in zip(variants, scores, strict=True):
        judged = {set_: one[key][DEVELOPMENT.get(set_, 0) :] for set_, one in found.items()}
        area = auroc(judged["clean"], judged["CIFAR-100"]).value
        row(title, *(f"{100 * (s > 1).mean():.1f}" for s in judged.values()), f"{100 * area:.1f}")


def main() -> None:
    for name in sys.argv[1:] or MODELS:
        sets = image_sets(name)
        heading(name, ["sanitizer", *sets, "AUROC, CIFAR-100"])
        row("images", *(len(x) - DEVELOPMENT.get(title, 0) for title, (x, _) in sets.items()), "")
        for variants in (FLOAT, INT8, *([DEEP] if name == "resnet20" else [])):
            if chosen := {k: v for k, v in variants.items() if re.search(os.environ.get("ROWS", ""), k)}:
                report(name, chosen, sets)


if __name__ == "__main__":
    main()
