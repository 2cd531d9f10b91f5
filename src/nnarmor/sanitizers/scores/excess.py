"""How far the neurons lie outside their ranges, in standard deviations.

score = Σ_i max(low_i(c) - t_i, t_i - high_i(c), 0) / σ_i,  c the predicted class
"""

import numpy as np
import onnx_ir as ir

from nnarmor.sanitizers.profile import Records
from nnarmor.sanitizers.scores.score import Neurons, Score, Wiring


class Excess(Score):
    def __init__(self, neurons: Neurons) -> None:
        self._neurons, self.layers = neurons, neurons.layers
        self._low, self._high = ((bound - neurons.means) * neurons.gains for bound in neurons.bounds)

    def reference(self, records: Records) -> np.ndarray:
        z, rows = self._neurons.deviations(records), self._neurons.groups.row[records.predicted]
        return np.abs(z - z.clip(self._low[rows], self._high[rows])).sum(1)

    def build(self, w: Wiring) -> ir.Value:
        below = w.b.op("Relu", w.b.op("Sub", w.by_group(self._low), w.deviations))
        above = w.b.op("Relu", w.b.op("Sub", w.deviations, w.by_group(self._high)))
        self.evidence = w.b.op("Add", below, above)
        return w.b.reduce("Sum", self.evidence)
