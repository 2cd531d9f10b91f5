"""What the benchmarks share."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import nnarmor

DATA = Path(os.environ.get("NNARMOR_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
CACHE = Path(__file__).resolve().parents[1] / ".cache"
CACHE.mkdir(exist_ok=True)
TRAIN = DATA / "cifar10" / "train.npz"
YOLO, PHOTOS = DATA / "yolo" / "yolov3-tiny.cfg", DATA / "yolo" / "photos"
MODELS = ("resnet20", "resnet56", "densenet")

warnings.simplefilter("ignore", nnarmor.NnarmorWarning)


def model_path(name: str) -> Path:
    return DATA / "models" / f"cifar10_{name}.onnx"


def test_images(dataset: str, rows: slice) -> tuple[np.ndarray, np.ndarray]:
    with np.load(DATA / dataset / "test.npz") as arrays:
        return arrays["x"][rows], arrays["y"][rows]


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(title: str, columns: Sequence[str]) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))
