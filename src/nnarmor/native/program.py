"""What the operators' rules write into: steps of C, the buffers that they touch, and the constants."""

import hashlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from nnarmor.graph import walk
from nnarmor.graph.frozen import Frozen, fixed
from nnarmor.graph.products import Geometry, Product
from nnarmor.native import text

ALIGNMENT = 64


class UnsupportedError(Exception):
    """A rule cannot serve this use of its operator. The message completes "OPERATOR ..."."""


@dataclass(eq=False)
class Buffer:
    """`place` is a byte offset in the arena or the weights, or the number of an input."""

    home: str  # arena, weights or inputs
    size: int
    place: int = 0
    first: int = 0  # the steps that write it and last read it
    last: int = 0
    content: np.ndarray | None = None
    in_layer: bool = False  # a layer's own signature covers it

    def address(self) -> str:
        return (
            f"lane->inputs[{self.place}]" if self.home == "inputs" else f"(lane->{self.home} + {self.place})"
        )


@dataclass(frozen=True)
class Tensor:
    buffer: Buffer
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> str:
        return text.TYPES[self.dtype.name]


@dataclass(frozen=True)
class Multiplication:
    """One row of the table that `multiply` in model.c reads. `layer` is None for a check's own product."""

    layer: str | None
    product: Product
    geometry: Geometry
    weights: Buffer
    bias: Buffer | None


@dataclass
class Program:
    frozen: Frozen
    layers: Mapping[str, str]  # from each layer's node to its name
    kept: Sequence[str]
    tensors: dict[str, Tensor] = field(default_factory=dict)
    steps: list[tuple[str, str, list[Tensor | None]]] = field(default_factory=list)  # comment, call, operands
    functions: dict[str, str] = field(default_factory=dict)  # from parameters and body to name
    multiplications: list[Multiplication] = field(default_factory=list)
    constants: dict[bytes, Buffer] = field(default_factory=dict)
    arena: list[Buffer] = field(default_factory=list)
    absorbed: set[ir.Node] = field(default_factory=set)  # nodes that an earlier step has done too

    @property
    def opset(self) -> int:
        return walk.opset(self.frozen.model)

    def shape(self, value: ir.Value | None) -> tuple[int, ...]:
        assert value is not None
        return self.frozen.facts[walk.name_of(value)].shape

    def constant(self, array: np.ndarray) -> Tensor:
        """Equal constants are stored once."""
        content = np.array(array, order="C", copy=None)
        key = hashlib.sha256(content.tobytes()).digest()
        buffer = self.constants.setdefault(key, Buffer("weights", content.nbytes, content=content))
        return Tensor(buffer, content.dtype, content.shape)

    def scratch(self, shape: Sequence[int], dtype: np.dtype | type = np.float32) -> Tensor:
        now = len(self.steps)
        self.arena.append(Buffer("arena", math.prod(shape) * np.dtype(dtype).itemsize, first=now, last=now))
        return Tensor(self.arena[-1], np.dtype(dtype), tuple(shape))

    def read(self, value: ir.Value | None) -> Tensor:
        assert value is not None
        array = fixed(value)
        return self.tensors[walk.name_of(value)] if array is None else self.constant(array)

    def write(self, value: ir.Value) -> Tensor:
        fact = self.frozen.facts[walk.name_of(value)]
        self.tensors[walk.name_of(value)] = self.scratch(fact.shape, fact.dtype)
        return self.tensors[walk.name_of(value)]

    def call(self, node: ir.Node, call: str, *operands: Tensor | None) -> None:
        """`call` has a {} for each operand's address."""
        for tensor in filter(None, operands):
            tensor.buffer.last = len(self.steps)
        self.steps.append((f"{node.op_type} {node.name or node.outputs[0].name}", call, list(operands)))

    def emit(self, node: ir.Node, body: str, **operands: Tensor) -> None:
        """A step with this body. Operands whose names begin with y are written."""
        if any(tensor.size == 0 for name, tensor in operands.items() if name == "y"):
            return
        used = {name: tensor for name, tensor in operands.items() if re.search(rf"\b{name}\b", body)}
        declared = [f"{'const ' * (name[0] != 'y')}{t.type} *restrict {name}" for name, t in used.items()]
        code = f"({', '.join(declared)}) {{\n{text.indent(body)}\n}}"
        name = self.functions.setdefault(code, f"{node.op_type.lower()}_{len(self.functions)}")
        casts = ", ".join(f"({'const ' * (key[0] != 'y')}{t.type} *){{}}" for key, t in used.items())
        self.call(node, f"{name}({casts});", *used.values())

    def plan_arena(self) -> int:
        """Place the buffers, the largest first, where no other is live at the same time. Returns the size."""
        placed: list[Buffer] = []
        for buffer in sorted(self.arena, key=lambda buffer: -buffer.size):
            rivals = (other for other in placed if other.first <= buffer.last and buffer.first <= other.last)
            for other in sorted(rivals, key=lambda other: other.place):
                if buffer.place + buffer.size <= other.place:
                    break
                buffer.place = max(buffer.place, aligned(other.place + other.size))
            placed.append(buffer)
        return aligned(max((buffer.place + buffer.size for buffer in placed), default=1))


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


Rule = Callable[[Program, ir.Node], None]
RULES: dict[str, tuple[Rule, int]] = {}


def rule(*operators: str, fixed_from: int = 1 << 30) -> Callable[[Rule], Rule]:
    """The inputs from `fixed_from` on must not depend on the image."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, (function, fixed_from)))
        return function

    return register
