"""Whether the image is far rougher or far flatter than any normal one.

Static and a dead camera should alarm on every model, and a small one can average both away before
its first tap. With r the mean difference between neighbouring pixels, m its median and q its quantiles:

    score = max((r - m) / (q99 - m), log(m / r) / log(m / q01))
"""

import numpy as np
import onnx_ir as ir

from nnarmor.sanitizers.profile import Profile, Records
from nnarmor.sanitizers.scores.score import Score, Wiring


class Texture(Score):
    guards = "image"

    def __init__(self, profile: Profile) -> None:
        low, middle, high = np.quantile(profile.scaling.roughness.astype(np.float64), [0.01, 0.5, 0.99])
        self._floor = 1e-3 * middle + 1e-9
        top, bottom = np.log(np.array([middle, low]) + self._floor)
        rough, flat = 1 / (high - middle + 10 * self._floor), 1 / (top - bottom + 0.01)
        self._gains, self._bias = np.diag([rough, -flat]), np.array([-middle * rough, top * flat])

    def reference(self, records: Records) -> np.ndarray:
        both = np.concatenate([records.roughness, np.log(records.roughness + self._floor)], 1)
        return (both @ self._gains + self._bias).max(1)

    def build(self, w: Wiring) -> ir.Value:
        both = w.b.concat([w.roughness, w.b.op("Log", w.b.op("Add", w.roughness, self._floor))])
        return w.b.reduce("Max", w.b.op("Gemm", both, self._gains, self._bias))
