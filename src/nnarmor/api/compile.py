"""`nnarmor compile`."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np

from nnarmor.base.errors import InputError, warn
from nnarmor.base.files import PathLike, filling
from nnarmor.base.result import Result
from nnarmor.formats.models import NATIVE_MANIFEST, ModelLike
from nnarmor.formats.preprocessing import ReadOptions
from nnarmor.native.plan import read_plan
from nnarmor.protection.compiler import PLAN_FILE, Compiler
from nnarmor.runtime.backend import Backend
from nnarmor.runtime.subject import Subject, open_subject


@dataclass(frozen=True)
class Compiled(Result):
    """`largest_difference` is from ONNX Runtime on noise, over an output's largest value; None if unrun."""

    out: str
    prefix: str
    pattern: str | None
    protected_layers: int
    layers: int
    weight_bytes: int
    arena_bytes: int
    largest_difference: float | None
    seconds: float


def check_native(subject: Subject, backend: Backend) -> float:
    """The model's own outputs must be ONNX Runtime's, and a fault-free run must raise no fault."""
    feed, largest = subject.noise(subject.batch or 1), 0.0
    expected, (found, fault) = subject.session(threads=1).run(feed), backend.run(feed)
    for name in (value.name or "" for value in subject.outputs):
        if (wanted := expected[name]).dtype.kind == "f" and np.isfinite(wanted).all() and wanted.size:
            gap = np.nan_to_num(np.abs(found[name] - wanted), nan=np.inf).max()
            largest = max(largest, float(gap / max(np.abs(wanted).max(), 1e-6)))
    if fault or backend.self_test() or largest > (0.3 if subject.quantised else 0.01):
        what = (
            f"differs from ONNX Runtime by {largest:.1g}" if not fault else "reports a fault on a clean run"
        )
        raise InputError(f"The native model {what}, so nothing was written: check the compiler's flags.")
    return largest


def compile(
    model: ModelLike,
    out: PathLike,
    *,
    plan: PathLike | None = None,
    prefix: str = "nnarmor",
    cc: str | None = None,
    **options: Unpack[ReadOptions],
) -> Compiled:
    """Write a model as C into the folder `out`, and build its libraries and its executable."""
    start, chosen = time.monotonic(), None if plan is None else read_plan(plan)
    subject = open_subject(model, None, **options)
    if chosen:
        chosen.check([layer.name for layer in subject.layers])
        if chosen.model not in (None, subject.identity):
            warn(
                "The plan was measured on a model with other weights, "
                "so its figures do not hold for this one."
            )
    if subject.quantised:
        warn(
            "The native target runs a quantised model in float32: the results are kept, but it is no faster."
        )
    with filling(out, NATIVE_MANIFEST) as folder:
        compiler = Compiler(subject, prefix, cc)
        sources = compiler.build(folder, chosen)
        difference = None if compiler.cross else check_native(subject, compiler.load(folder, chosen))
    if not chosen and Path(out, PLAN_FILE).exists():
        warn(f"{Path(out, PLAN_FILE)} is left from an earlier build: this one has no protection.")
    protected = sum(bool(chosen and chosen.diagnostic(layer.name)) for layer in subject.layers)
    sizes = sources.weight_bytes, sources.arena_bytes
    pattern, seconds = chosen.pattern if chosen else None, time.monotonic() - start
    return Compiled(
        str(Path(out)), prefix, pattern, protected, len(subject.layers), *sizes, difference, seconds
    )
