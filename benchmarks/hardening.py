"""The time and peak memory of the harden command on ResNet-20: python benchmarks/hardening.py"""

import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime as ort
from common import TRAIN, heading, model_path, row, test_images


def plain_pass() -> float:
    x = np.load(TRAIN)["x"].transpose(0, 3, 1, 2).astype("float32", "C") / 255
    session, start = ort.InferenceSession(model_path("resnet20")), time.perf_counter()
    for first in range(0, len(x), 64):
        session.run(None, {"image": x[first : first + 64]})
    return time.perf_counter() - start


def write_copies(path: Path, copies: int) -> None:
    x = np.load(TRAIN)["x"]
    header = {"descr": "|u1", "fortran_order": False, "shape": (copies * len(x), *x.shape[1:])}
    with zipfile.ZipFile(path, "w") as archive, archive.open("x.npy", "w", force_zip64=True) as file:
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(copies):
            file.write(x.tobytes())


# Linux counts a parent's memory into a child's peak, so a small process in between does the measuring.
MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "nnarmor", *sys.argv[1:]], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def harden(data: Path, folder: Path) -> tuple[float, float]:
    flags = [
        "--data",
        data,
        "--validation",
        folder / "validation.npy",
        "--false-alarm",
        "0.02",
        "-o",
        os.devnull,
    ]
    start = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", MEASURE, "harden", model_path("resnet20"), *flags])
    return time.perf_counter() - start, int(peak) / 1024


def main() -> None:
    heading("Hardening", ["images", "seconds", "plain passes", "peak MB"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.save(folder / "validation.npy", test_images("cifar10", slice(2000))[0])
        write_copies(folder / "large.npz", 10)
        once = plain_pass()
        row("20,000, plain pass", f"{once:.1f}", 1, "")
        for copies, data in ((1, TRAIN), (10, folder / "large.npz")):
            seconds, peak = harden(data, folder)
            row(f"{20_000 * copies:,}", f"{seconds:.1f}", f"{seconds / once / copies:.2f}", f"{peak:.0f}")


if __name__ == "__main__":
    main()
