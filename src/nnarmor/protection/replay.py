"""Whether a fault in a layer's input or in its raw result would be flagged by the kernels."""

import numpy as np

from nnarmor.faults.sites import Fault, corrupted
from nnarmor.formats.images import Feed
from nnarmor.graph import walk
from nnarmor.graph.layers import Layer
from nnarmor.kernels.catalogue import REGISTERS, RegisterFault
from nnarmor.kernels.cpu import cpu
from nnarmor.native.operators.movement import VIEWS
from nnarmor.native.plan import Plan
from nnarmor.protection.artefacts import Artefact
from nnarmor.protection.survey import layer_operands


class Replay:
    def __init__(self, artefact: Artefact, plan: Plan) -> None:
        self._artefact, self._plan = artefact, plan

    def flags(self, layer: Layer, site: str, fault: Fault, feed: Feed) -> bool:
        """For a fault that changes the answer."""
        twin = self._artefact.twin
        if self._plan.pattern != "live":  # two runs differ in their outputs; a later test sees nothing
            value = walk.values_by_name(twin.model.graph)[fault.tensor]
            while (node := value.producer()) and node.op_type in VIEWS:
                value = walk.operand(node, 0)
            return self._plan.pattern == "redundant" and not value.is_graph_input()  # which both runs read
        if not self._plan.diagnostic(layer.name):
            return False
        # The layer alone, on the kernel's build with hooks. Later layers may flag an overflow too.
        [one], kernel = layer_operands(twin, [layer], feed), cpu("inject")
        g, packed = one.geometry, kernel.pack(one.geometry, one.weights)
        if layer.op_type == "ConvTranspose" and site == "results":  # its sums are finished outside the kernel
            return False
        if site == "activations":
            x, place = one.x.copy(), slice(fault.index % one.x.size, fault.index % one.x.size + 1)
            x[place] = corrupted(x[place], fault.bit)
            return bool(kernel.prepare(g, x, packed, "abft")()[1].failed)
        row, column = map(int, np.unravel_index(fault.index % np.prod(g.output_shape), g.output_shape))
        pixel, filter = (row, column) if g.dense else (column, row)
        group, filter = divmod(filter, g.filters)
        a, b = one.matrices(group)
        strike = RegisterFault(1 + REGISTERS.index("accumulators"), pixel, filter, g.depth - 1, fault.bit)
        return bool(kernel.matmul(a, b, "abft", strike)[1].failed)
