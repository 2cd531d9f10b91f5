"""Time and size of the models that detection.py hardened: python benchmarks/cost.py [MODEL...]"""

import sys

from common import CACHE, MODELS, heading, model_path, row, test_images
from detection import DEEP, FLOAT, INT8

from nnarmor.formats.models import load_model
from nnarmor.runtime.session import Session
from nnarmor.runtime.timing import compare_sessions


def main() -> None:
    feed = {"image": test_images("cifar10", slice(64))[0].transpose(0, 3, 1, 2).astype("float32", "C") / 255}
    for name in sys.argv[1:] or MODELS:
        heading(name, ["sanitizer", "batch 1", "batch 64", "size"])
        plain = Session(load_model(model_path(name)), threads=1)
        for title in (*FLOAT, *INT8, *DEEP):
            path = CACHE / name / f"{title}.onnx"
            if not path.exists() or any(same in title for same in ("--tolerance", "--band", "rules")):
                continue  # the paper's rules change only the thresholds
            hardened, seconds = Session(load_model(path), threads=1), 4 if title == "default" else 0.7
            costs = [compare_sessions(plain, hardened, feed, batch, seconds).ratio for batch in (1, 64)]
            row(
                title,
                *(c.show(".2f") for c in costs),
                f"{path.stat().st_size / model_path(name).stat().st_size:.2f}",
            )


if __name__ == "__main__":
    main()
