"""`nnarmor demo`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from nnarmor.api.evaluate import evaluate
from nnarmor.api.harden import Hardened, harden
from nnarmor.base.files import PathLike, check_writable, replacing
from nnarmor.base.result import Result
from nnarmor.evaluation.digits import load_digits, train_cnn, unknown_images
from nnarmor.evaluation.summary import Evaluation
from nnarmor.formats.models import save_model


@dataclass(frozen=True)
class Demo(Result):
    report: str
    model: str
    hardened_model: str
    images: list[str]  # a digit and a patch of a photo, to try with `run`
    hardened: Hardened
    evaluation: Evaluation


def demo(out: PathLike = "demo", *, seed: int = 0) -> Demo:
    """Train a digit reader, harden it, evaluate it, and write the models and a report into a folder."""
    folder, rng = Path(out), np.random.default_rng(seed)
    report, plain, hard = (
        check_writable(folder / "report.html"),
        folder / "model.onnx",
        folder / "hardened.onnx",
    )
    x, y = load_digits()
    train, validation, test = np.split(rng.permutation(len(x)), [1000, 1400])
    with threadpool_limits(1):  # the matrices are too small to share
        save_model(train_cnn(x[train], y[train], rng), plain)
    hardened = harden(plain, (x[train], y[train]), validation=x[validation], false_alarm=0.02, seed=seed)
    hardened.save(hard)
    unknown = unknown_images(x[test], rng)
    evaluation = evaluate(hard, (x[test], y[test]), anomalies=unknown, camera=True, report=report, seed=seed)
    pictures = {folder / "digit.png": x[test[0]], folder / "photo.png": unknown["photo patches"][0]}
    for path, picture in pictures.items():
        with replacing(path) as temporary:
            Image.fromarray(picture).save(temporary)
    return Demo(str(report), str(plain), str(hard), list(map(str, pictures)), hardened, evaluation)
