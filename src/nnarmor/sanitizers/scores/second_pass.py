"""How much the answer moves when the image is mirrored or shifted.

A minimal attack sits just past a decision boundary, and a harmless change tends to undo it.

    score = |softmax(z / T) - softmax(z' / T)|_1,  T a fixed share of the logits' standard deviation
"""

import numpy as np
import onnx_ir as ir
from scipy.special import softmax

from nnarmor.sanitizers.profile import Profile, Records
from nnarmor.sanitizers.scores.score import TINY, Score, Wiring

_TEMPERATURE = 0.4


class SecondPass(Score):
    def __init__(self, profile: Profile, change: str) -> None:
        self._change = change
        self._gain = float(1 / (_TEMPERATURE * np.sqrt(profile.scaling.logits.var(1).mean()) + TINY))

    def reference(self, records: Records) -> np.ndarray:
        return np.abs(softmax(records.logits * self._gain, 1) - softmax(records.second * self._gain, 1)).sum(1)

    def build(self, w: Wiring) -> ir.Value:
        passes = (w.logits, w.second_logits(self._change))
        first, second = (w.b.op("Softmax", w.b.op("Mul", logits, self._gain), axis=1) for logits in passes)
        return w.b.reduce("L1", w.b.op("Sub", first, second))
