"""Which output holds a classifier's scores, and what they say."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx_ir as ir
from scipy.special import expit, softmax

from nnarmor.base.errors import InputError, some
from nnarmor.graph import walk
from nnarmor.graph.facts import Fact, Facts
from nnarmor.graph.layers import find_logits
from nnarmor.runtime.tasks.task import Changes, Criteria, Names, Outputs, Task

_SCORE_TYPES = ("float16", "float32", "float64", "uint8", "int8")


@dataclass(frozen=True)
class Classifier(Task):
    """`scores` is an output, and `logits` the value before its Softmax or Sigmoid, if it has one.

    `read` gives the top class, or -1 where an output is not finite.
    """

    name: ClassVar[str] = "classify"

    scores: str
    logits: str
    width: int
    separate: bool  # each class has a Sigmoid of its own
    floats: tuple[str, ...]  # the outputs that can be NaN

    @property
    def values(self) -> Sequence[str]:
        return list(dict.fromkeys([self.logits, *self.floats]))

    def read(self, outputs: Outputs, criteria: Criteria) -> np.ndarray:
        answers = self.answers(outputs)
        finite = [np.isfinite(outputs[name]).reshape(len(answers), -1).all(1) for name in self.floats]
        return np.where(np.all(finite, 0), answers, -1)

    def compare(self, before: np.ndarray, after: np.ndarray, criteria: Criteria) -> Changes:
        return Changes(before != after)

    def describe(self, answer: int, names: Names) -> str:
        return names(answer) if answer >= 0 else "not finite"

    @property
    def classes(self) -> int:
        """One score stands for two classes."""
        return max(self.width, 2)

    def rows(self, outputs: dict[str, np.ndarray]) -> np.ndarray:
        """The logits as (N, classes). One logit z becomes (0, z), whose softmax is its sigmoid."""
        z = outputs[self.logits].reshape(-1, self.width).astype(np.float32)
        return np.concatenate([np.zeros_like(z), z], 1) if self.width == 1 else z

    def answers(self, outputs: dict[str, np.ndarray]) -> np.ndarray:
        return self.rows(outputs).argmax(1)

    def confidences(self, outputs: dict[str, np.ndarray]) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            rows = self.rows(outputs)
            return (expit(rows) if self.separate and self.width > 1 else softmax(rows, 1)).max(1)


def _is_score_row(fact: Fact | None) -> bool:
    if fact is None or not fact.separable or fact.dtype.name not in _SCORE_TYPES:
        return False
    return sum(length > 1 for axis, length in enumerate(fact.shape) if axis != fact.axis) <= 1


def find_classifier(outputs: Sequence[ir.Value], facts: Facts, chosen: str | None) -> Classifier | None:
    """None if no output is one row of scores an image, as with a detector."""
    names = some(f"{value.name} {value.shape or ''}".strip() for value in outputs)
    rows = [v for v in outputs if chosen in (None, v.name) and _is_score_row(facts.get(walk.name_of(v)))]
    if chosen is None:  # one score for each of several boxes is no row of classes
        shapes = [fact.shape for value in outputs if (fact := facts.get(walk.name_of(value)))]
        boxes = {shape[:2] for shape in shapes if len(shape) == 3 and shape[1] > 1 and shape[2] == 4}
        rows = [value for value in rows if facts[walk.name_of(value)].shape[:2] not in boxes]

    def logits(value: ir.Value) -> ir.Value:
        found = find_logits(value, facts[walk.name_of(value)].per_image == 1)
        return found if _is_score_row(facts.get(walk.name_of(found))) else value

    if len(set(map(logits, rows))) > 1:
        rows = [value for value in rows if re.search("logit|prob|softmax", walk.name_of(value), re.I)]
        if len(set(map(logits, rows))) != 1:
            raise InputError(f"Several outputs could be the class scores: choose --output from {names}.")
    if not rows:
        return None
    name = walk.name_of(logits(rows[0]))
    separate = any(node.op_type == "Sigmoid" for node in logits(rows[0]).consumers())
    known = {walk.name_of(v): fact for v in outputs if (fact := facts.get(walk.name_of(v)))}
    floats = [
        key for key, fact in known.items() if fact.dtype.kind == "f" and fact.axis == 0 and fact.separable
    ]
    return Classifier(walk.name_of(rows[0]), name, facts[name].per_image, separate, tuple(floats))
