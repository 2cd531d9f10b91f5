"""Any other model, such as one that steers. Its answer is its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from nnarmor.base.errors import some
from nnarmor.runtime.tasks.task import Changes, Criteria, Names, Outputs, Task

Answer = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Values(Task):
    name: ClassVar[str] = "values"

    outputs: tuple[str, ...]

    @property
    def values(self) -> Sequence[str]:
        return self.outputs

    def read(self, outputs: Outputs, criteria: Criteria) -> list[Answer]:
        arrays = [np.atleast_1d(outputs[name]) for name in self.outputs]
        if len({len(array) for array in arrays}) > 1:  # they have no axis of images, and so hold one
            return [tuple(arrays)]
        return list(zip(*arrays, strict=True))

    def compare(self, before: list[Answer], after: list[Answer], criteria: Criteria) -> Changes:
        def same(a: np.ndarray, b: np.ndarray) -> bool:
            room = (
                criteria.value_tolerance * np.abs(a[np.isfinite(a)]).max(initial=0)
                if a.dtype.kind == "f"
                else 0
            )
            return a.shape == b.shape and np.allclose(a, b, 0, room, equal_nan=True)

        if len(before) != len(after):
            return Changes(np.ones(len(before), bool))
        with np.errstate(all="ignore"):
            return Changes(np.array([not all(map(same, a, b)) for a, b in zip(before, after, strict=True)]))

    def describe(self, answer: Answer, names: Names) -> str:
        more = ", ..." if answer[0].size > 4 or len(answer) > 1 else ""
        return some(f"{value:.3g}" for value in answer[0].ravel()[:4]) + more
