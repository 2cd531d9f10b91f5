"""The default sanitizer on other exporters' models and on large ones: python benchmarks/other_models.py

It needs `pip install transformers onnxscript`, and downloads two models from huggingface.co. They
are calibrated on crops of ten photos, which shows cost and size, and says little about detection.
"""

import numpy as np
from common import CACHE, DATA, heading, row, test_images
from PIL import Image

import nnarmor
from nnarmor.formats.models import load_model
from nnarmor.runtime.subject import Subject
from nnarmor.runtime.timing import compare_sessions

FOREIGN = {"cifar10_small_tf2onnx": "cifar10", "mnist_cntk": "mnist"}
LARGE = {
    "microsoft/resnet-50": ({"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}, 1000),
    "google/vit-base-patch16-224": ({"mean": 0.5, "std": 0.5}, 300),
}


def exported(name: str):
    path = CACHE / f"{name.partition('/')[2]}.onnx"
    if not path.exists():
        import torch
        import transformers

        model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
        shapes = ({0: torch.export.Dim("batch")},)
        example = (torch.zeros(2, 3, 224, 224),)
        torch.onnx.export(model, example, path, dynamic_shapes=shapes, output_names=["logits"], verbose=False)
    return path


def crops(count: int, rng: np.random.Generator) -> np.ndarray:
    photos, made = [Image.open(path) for path in sorted((DATA / "yolo" / "photos").iterdir())], []
    for index in range(count):
        photo = photos[index % len(photos)]
        side = int(rng.integers(100, min(photo.size)))
        x, y = (int(rng.integers(0, length - side)) for length in photo.size)
        made.append(np.asarray(photo.resize((224, 224), box=(x, y, x + side, y + side))))
    return np.stack(made)


def report(name: str, path, hardened: nnarmor.Hardened, clean: np.ndarray) -> None:
    hardened.save(CACHE / "other.onnx")
    noise = np.random.default_rng(1).integers(0, 256, (50, *clean.shape[1:]), np.uint8)
    plain, guarded = (Subject(load_model(one)) for one in (path, CACHE / "other.onnx"))
    cost = compare_sessions(
        plain.session(threads=1), guarded.session(threads=1), plain.noise(1), 1, seconds=8
    )
    rates = [f"{100 * hardened.run(images).alarm.mean():.1f}" for images in (clean, noise, noise[:1] * 0)]
    sizes = f"{hardened.plain_bytes / 1e6:.2f} to {hardened.bytes / 1e6:.2f}"
    row(name, hardened.neurons, *rates, f"{1000 * cost.plain_seconds:.3g}", cost.ratio.show(".2f"), sizes)


def main() -> None:
    heading(
        "Other models", ["model", "neurons", "clean", "noise", "black", "plain ms", "time, batch 1", "MB"]
    )
    for name, dataset in FOREIGN.items():
        path, validation = DATA / "models" / "foreign" / f"{name}.onnx", test_images(dataset, slice(2000))
        hardened = nnarmor.harden(path, DATA / dataset / "train.npz", validation=validation, false_alarm=0.02)
        report(name, path, hardened, test_images(dataset, slice(2000, None))[0])
    for name, (preprocessing, count) in LARGE.items():
        path, rng = exported(name), np.random.default_rng(0)
        hardened = nnarmor.harden(path, crops(count, rng), false_alarm=0.02, **preprocessing)
        report(name, path, hardened, crops(count // 3, rng))


if __name__ == "__main__":
    main()
