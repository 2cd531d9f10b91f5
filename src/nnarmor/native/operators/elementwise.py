"""Operators that make each result from one element of each input. `a`, `b` and `c` stand for those."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from nnarmor.graph import walk
from nnarmor.graph.frozen import fixed
from nnarmor.native import text
from nnarmor.native.program import Program, Tensor, UnsupportedError, rule

# Functions of libm run in double, so that their float results are the same on every machine.
_FORMULAS = {
    "Abs": "a < 0 ? -a : a",
    "Neg": "-a",
    "Relu": "a < 0 ? 0 : a",
    "LeakyRelu": "a < 0 ? {alpha} * a : a",
    "PRelu": "a < 0 ? b * a : a",
    "Elu": "a < 0 ? {alpha} * expm1(a) : a",
    "Selu": "{gamma} * (a < 0 ? {alpha} * expm1(a) : a)",
    "Celu": "a < 0 ? {alpha} * expm1(a / {alpha}) : a",
    "Sigmoid": "1 / (1 + exponential(-a))",
    "HardSigmoid": "CLAMP({alpha} * a + {beta}, 0, 1)",
    "HardSwish": "a * CLAMP(a * (1.0f / 6) + 0.5f, 0, 1)",
    "Softplus": "softplus(a)",
    "Softsign": "a / (1 + (a < 0 ? -a : a))",
    "Mish": "a * tanh(softplus(a))",
    "Exp": "exponential(a)",
    "Reciprocal": "1 / a",
    "Round": "rint(a)",
    "Sign": "a > 0 ? 1 : a == 0 ? 0 : a < 0 ? -1 : a",
    "IsNaN": "a != a",
    "Not": "!a",
    "Pow": "b == 2 ? (double)a * a : pow(a, b)",
    "Where": "a ? b : c",
    "Xor": "!a != !b",
    **{name: f"{name.lower()}(a)" for name in ("Tanh", "Log", "Sqrt", "Erf", "Floor", "Ceil", "Sin", "Cos")},
    **{name: f"a {sign} b" for name, sign in {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/"}.items()},
    **{
        name: f"a {sign} b" for name, sign in {"Equal": "==", "Less": "<", "Greater": ">", "Or": "||"}.items()
    },
    **{
        name: f"a {sign} b"
        for name, sign in {"LessOrEqual": "<=", "GreaterOrEqual": ">=", "And": "&&"}.items()
    },
}
_DEFAULTS = {
    "LeakyRelu": {"alpha": 0.01},
    "Elu": {"alpha": 1.0},
    "Celu": {"alpha": 1.0},
    "Selu": {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
}


def _letters(count: int) -> list[str]:
    return [*"abcde", *(f"a{number}" for number in range(count))][:count]


def apply(p: Program, node: ir.Node, formula: str, inputs: Sequence[Tensor], y: Tensor | None = None) -> None:
    y = y or p.write(node.outputs[0])
    steps = [text.broadcast_strides(tensor.shape, len(y.shape)) for tensor in (y, *inputs)]
    loops, (at, *places) = text.merged(y.shape, steps)
    named = dict(zip(_letters(len(inputs)), inputs, strict=True))
    loads = [
        f"const {x.type} {name} = x{name}[{i}];" for (name, x), i in zip(named.items(), places, strict=True)
    ]
    body = text.nest(loops, *loads, f"y[{at}] = ({y.type})({formula});")
    p.emit(node, body, y=y, **{f"x{name}": x for name, x in named.items()})


def _inputs(p: Program, node: ir.Node) -> list[Tensor]:
    return [p.read(value) for value in node.inputs if value]


@rule(*_FORMULAS)
def formula(p: Program, node: ir.Node) -> None:
    inputs, found = _inputs(p, node), _FORMULAS[node.op_type]
    if node.op_type == "Div" and inputs[0].dtype.kind != "f":  # the two divisions that trap
        found = (
            "b == 0 ? 0 : "
            + "b == -1 ? (int64_t)(0 - (uint64_t)a) : " * (inputs[0].dtype.kind == "i")
            + found
        )
    elif node.op_type == "Abs":
        found = {"float32": "fabsf(a)", "float64": "fabs(a)"}.get(inputs[0].dtype.name, found)
    if inputs[0].dtype == np.float64:
        found = found.replace("exponential", "exp")
    settings = _DEFAULTS.get(node.op_type, {}) | walk.settings(node)
    apply(p, node, found.format(**{name: text.literal(value) for name, value in settings.items()}), inputs)


@rule("Sum", "Mean", "Max", "Min")
def several(p: Program, node: ir.Node) -> None:
    names, form = _letters(len(node.inputs)), {"Max": "MOST({}, {})", "Min": "LEAST({}, {})"}
    joined = functools.reduce(form.get(node.op_type, "({} + {})").format, names)
    apply(p, node, f"{joined} / {len(names)}" if node.op_type == "Mean" else joined, _inputs(p, node))


@rule("Gelu")
def gelu(p: Program, node: ir.Node) -> None:
    rough = walk.attribute(node, "approximate") == "tanh"
    inner = (
        "tanh(0.7978845608028654 * (a + 0.044715 * a * a * a))" if rough else "erf(a * 0.7071067811865476)"
    )
    apply(p, node, f"0.5 * a * (1 + {inner})", _inputs(p, node))


@rule("Clip")
def clip(p: Program, node: ir.Node) -> None:
    inputs, found = [p.read(node.inputs[0])], "a"
    for place, key, macro in ((1, "min", "MOST"), (2, "max", "LEAST")):
        if value := walk.optional(node, place):
            inputs.append(p.read(value))
            found = f"{macro}({found}, {'abc'[len(inputs) - 1]})"
        elif key in node.attributes:
            found = f"{macro}({found}, {text.literal(walk.attribute(node, key))})"
    apply(p, node, found, inputs)


@rule("Cast", "CastLike")
def cast(p: Program, node: ir.Node) -> None:
    x, y = p.read(node.inputs[0]), p.write(node.outputs[0])
    whole = x.dtype.kind == "f" and y.dtype.kind in "iu"  # C leaves a float out of range undefined
    apply(
        p,
        node,
        "a != 0" if y.dtype == bool else "a > -9e18 && a < 9e18 ? (int64_t)a : 0" if whole else "a",
        [x],
        y,
    )


def along(tensor: Tensor, axis: int, rank: int) -> Tensor:
    """A row of values, one for each place on an axis."""
    return replace(tensor, shape=(tensor.size, *[1] * (rank - 1 - axis % rank)) if tensor.size > 1 else ())


@rule("QuantizeLinear", "DequantizeLinear")
def quantisation(p: Program, node: ir.Node) -> None:
    if walk.attribute(node, "block_size"):
        raise UnsupportedError("in blocks")
    (x, *rest), y = _inputs(p, node), p.write(node.outputs[0])
    inputs = [x, *(along(t, walk.attribute(node, "axis", 1), max(1, len(x.shape))) for t in rest)]
    zero = "c" * (len(rest) > 1) or "0"
    if node.op_type == "DequantizeLinear":
        return apply(p, node, f"(float)(a - {zero}) * b", inputs, y)
    low, high = np.iinfo(y.dtype).min, np.iinfo(y.dtype).max
    apply(p, node, f"quantised(a / b, {zero}, {low}, {high})", inputs, y)


@rule("BatchNormalization", fixed_from=1)
def batch_norm(p: Program, node: ir.Node) -> None:
    if walk.attribute(node, "training_mode"):
        raise UnsupportedError("in training mode")
    x = p.read(node.inputs[0])
    (scale, bias, mean, variance) = (np.float64(1) * np.asarray(fixed(v)) for v in node.inputs[1:])
    gain = scale / np.sqrt(variance + walk.attribute(node, "epsilon", 1e-5))
    terms = [along(p.constant(term.astype(x.dtype)), 1, len(x.shape)) for term in (gain, bias - mean * gain)]
    apply(p, node, "a * b + c", [x, *terms])
