"""One file a task, and recognising a model's task from its outputs."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from nnarmor.base.errors import InputError, choice, some
from nnarmor.graph import walk
from nnarmor.graph.facts import Facts
from nnarmor.runtime.tasks.classify import find_classifier
from nnarmor.runtime.tasks.detect import LAYOUTS, Detector, find_layout
from nnarmor.runtime.tasks.segment import Segmenter, class_axis
from nnarmor.runtime.tasks.task import Outputs, Task
from nnarmor.runtime.tasks.values import Values

TASKS = ("classify", "detect", "segment", "values", *(f"detect:{layout}" for layout in LAYOUTS))


def _detector(samples: Outputs, size: tuple[int, int], wanted: str | None) -> Detector | None:
    for name, sample in samples.items():
        layout = find_layout(sample)
        if wanted and sample.ndim == 3 and min(sample.shape[1:]) >= 5:
            likely = "darknet" if sample.shape[1] > sample.shape[2] else "yolov8"
            layout = wanted.partition(":")[2] or layout or likely
        if layout:
            centres = sample[:, :2] if layout == "yolov8" else sample[..., :2]
            relative = 0 < np.abs(centres).max() < 1.5 < min(size) / 4
            return Detector(name, layout, size[::-1] if relative else (1, 1))
    return None


def _segmenter(samples: Outputs, size: tuple[int, int], forced: bool) -> Segmenter | None:
    for name, sample in samples.items():
        axis = class_axis(sample.shape, size)
        if forced and axis == 0 and sample.ndim in (3, 4):
            axis = 1 if sample.ndim == 4 else None
        alike = all(other.shape == sample.shape for other in samples.values())  # unlike a detector's heads
        if axis != 0 and (forced or alike):
            return Segmenter(name, axis, 0.5 if sample.min() >= 0 and sample.max() <= 1 else 0.0)
    return None


def find_task(
    outputs: Sequence[ir.Value],
    facts: Facts,
    size: tuple[int, int],
    wanted: str | None,
    chosen: str | None,
    trial: Callable[[Sequence[str]], Outputs],
) -> Task:
    """`wanted` and `chosen` are `--task` and `--output`. `trial` runs the model on noise."""
    choice("--task", wanted or "values", TASKS)
    listed = some(f"{value.name} {value.shape or ''}".strip() for value in outputs)
    if chosen is not None and chosen not in [value.name for value in outputs]:
        raise InputError(f"The model has no output {chosen!r}: choose --output from {listed}.")
    names = [walk.name_of(value) for value in outputs if chosen in (None, value.name) and value.name in facts]
    found: Task | None = find_classifier(outputs, facts, chosen) if wanted in (None, "classify") else None
    if found is None and wanted not in ("classify", "values"):
        shaped = [name for name in names if facts[name].rank in (3, 4) and facts[name].axis == 0]
        samples = {name: array for name, array in (trial(shaped) if shaped else {}).items() if array.size}
        if wanted != "segment":
            found = _detector(samples, size, wanted)
        if found is None and wanted in (None, "segment"):
            found = _segmenter(samples, size, bool(wanted))
    if found is None and wanted not in (None, "values"):
        raise InputError(f"No output fits --task {wanted} ({listed}): drop it, or use --task values.")
    return found or Values(tuple(names))
