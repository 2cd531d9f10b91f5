"""Convolutions and matrix products: on the kernel where the weights are constant, and else as plain loops."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from nnarmor.graph import walk
from nnarmor.graph.frozen import fixed, sole_reader
from nnarmor.graph.products import CLIP, LEAKY, Product, find_product
from nnarmor.graph.windows import Window, window
from nnarmor.kernels.cpu import cpu
from nnarmor.native import text
from nnarmor.native.operators.elementwise import apply
from nnarmor.native.operators.pooling import plane_index, window_places
from nnarmor.native.program import Multiplication, Program, Tensor, rule

_FEW_ROWS = 8  # below this, a check's own small product is quicker as a loop


def _activation(node: ir.Node | None) -> tuple[int, float, float] | None:
    kind = node and walk.operator(node)
    if node and kind == "LeakyRelu" and 0 < (slope := walk.attribute(node, "alpha", 0.01)) < 1:
        return LEAKY, slope, 0.0
    if node and kind in ("Relu", "Clip") and all(fixed(v) is not None for v in node.inputs[1:] if v):
        ends = [
            walk.attribute(node, "min", 0 if kind == "Relu" else -math.inf),
            walk.attribute(node, "max", math.inf),
        ]
        for side in (0, 1):
            if (given := fixed(walk.optional(node, side + 1))) is not None:
                ends[side] = given.item()
        return CLIP, ends[0], ends[1]
    return None


def _product(p: Program, node: ir.Node) -> Product | None:
    weights, bias = fixed(node.inputs[1]), walk.optional(node, 2)
    if weights is None or weights.dtype != np.float32 or not weights.size or 0 in p.shape(node.outputs[0]):
        return None
    if node.op_type == "Conv" and bias and fixed(bias) is None:
        return None
    return find_product(node, p.shape(node.inputs[0]), weights.shape, p.shape(node.outputs[0]))


def _multiply(
    p: Program, node: ir.Node, product: Product, bias: np.ndarray | None, y: Tensor | None, gain: float = 1
) -> None:
    """Without `y`, the sum and the activation that follow the node become part of the product."""
    result, residual, geometry = node.outputs[0], None, product.geometry
    if y is None:
        reader = sole_reader(result, p.kept)
        if reader and walk.operator(reader) == "Add":
            other = next(value for value in reader.inputs if value and value is not result)
            row, same = fixed(other), p.shape(reader.outputs[0]) == p.shape(result)
            if (
                same
                and geometry.dense
                and bias is None
                and row is not None
                and row.size == geometry.filters == (1, *row.shape)[-1]
            ):
                bias, result = row, reader.outputs[0]
            elif (
                not geometry.dense and other.name in p.tensors and same and p.shape(other) == p.shape(result)
            ):
                residual, result = p.read(other), reader.outputs[0]
            p.absorbed |= {reader} if result is reader.outputs[0] else set()
        if (reader := sole_reader(result, p.kept)) and (activation := _activation(reader)):
            geometry, result = replace(geometry, activation=activation), reader.outputs[0]
            p.absorbed.add(reader)
        y = p.write(result)
    weights = p.constant(
        cpu().pack(geometry, np.float32(gain) * product.matrix(np.asarray(fixed(node.inputs[1]))))
    )
    offsets = None if bias is None else p.constant(bias.astype(np.float32).ravel()).buffer
    p.multiplications.append(
        Multiplication(p.layers.get(node.name or ""), product, geometry, weights.buffer, offsets)
    )
    call = f"multiply(lane, {len(p.multiplications) - 1}, {{}}, {{}}, {{}});"
    p.call(node, call, p.read(node.inputs[0]), residual, y)


def _biased(p: Program, node: ir.Node, y: Tensor) -> tuple[str, dict[str, Tensor]]:
    """C that fills the result with the bias, and its operands."""
    bias, area = walk.optional(node, 2), math.prod(y.shape[2:])
    loops = [("n", y.shape[0]), ("f", y.shape[1]), ("i", area)]
    fill = text.nest(loops, f"y[(n * {y.shape[1]} + f) * {area} + i] = {'bias[f]' if bias else 0};")
    return fill, {"y": y, **({"bias": p.read(bias)} if bias else {})}


@rule("Conv")
def convolution(p: Program, node: ir.Node) -> None:
    if product := _product(p, node):
        return _multiply(p, node, product, fixed(walk.optional(node, 2)), None)
    x, w, y = p.read(node.inputs[0]), p.read(node.inputs[1]), p.write(node.outputs[0])
    size, out, (filters, channels, *kernel) = x.shape[2:], y.shape[2:], w.shape
    places, inside = window_places(window(walk.settings(node), size, kernel), size, out)
    source = f"n * {x.shape[1]} + f / {filters // walk.attribute(node, 'group', 1)} * {channels} + c"
    term = f"w[{plane_index(f'f * {channels} + c', 't', kernel)}] * x[{plane_index(source, 'p', size)}]"
    loops = [
        ("n", x.shape[0]),
        ("f", filters),
        ("c", channels),
        *text.named("t", kernel)[0],
        *text.named("o", out)[0],
    ]
    add = text.nest(
        loops, places, f"if ({inside}) y[{plane_index(f'n * {filters} + f', 'o', out)}] += {term};"
    )
    fill, operands = _biased(p, node, y)
    p.emit(node, text.nest([], fill, add), **operands, x=x, w=w)


def _transposed_window(
    node: ir.Node, size: tuple[int, ...], out: tuple[int, ...], kernel: list[int]
) -> Window:
    """That of the convolution which this one transposes."""
    settings = walk.settings(node)
    w, mode = window({**settings, "auto_pad": None}, out, kernel), settings.get("auto_pad") or "NOTSET"
    if "output_shape" not in settings and not mode.startswith("SAME"):
        return w
    extra = settings.get("output_padding") or [0] * len(size)
    full = [
        s * (n - 1) + e + d * (k - 1) + 1
        for s, n, e, d, k in zip(w.strides, size, extra, w.dilations, kernel, strict=True)
    ]
    totals = [max(0, whole - n) for whole, n in zip(full, out, strict=True)]
    return replace(w, before=[total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in totals])


@rule("ConvTranspose")
def transposed_convolution(p: Program, node: ir.Node) -> None:
    x, (inputs, each, *kernel) = p.read(node.inputs[0]), p.shape(node.inputs[1])
    size, (_, filters, *rest) = x.shape[2:], p.shape(node.outputs[0])
    out, channels = tuple(rest), inputs // walk.attribute(node, "group", 1)
    loops, row = [("n", x.shape[0]), ("f", filters)], f"n * {filters} + f"
    if product := _product(p, node):
        given = {"x": p.scratch((product.repeats, *product.geometry.output_shape))}
        _multiply(p, node, product, None, given["x"])
        term = f"x[{plane_index(plane_index(row, 't', kernel), 'o', size)}]"
    else:
        given, channel = {"x": x, "w": p.read(node.inputs[1])}, f"f / {each} * {channels} + c"
        weight = plane_index(f"({channel}) * {each} + f % {each}", "t", kernel)
        term = f"w[{weight}] * x[{plane_index(f'n * {inputs} + {channel}', 'o', size)}]"
        loops.append(("c", channels))
    places, inside = window_places(_transposed_window(node, size, out, kernel), out, size)
    loops += [*text.named("t", kernel)[0], *text.named("o", size)[0]]
    add = text.nest(loops, places, f"if ({inside}) y[{plane_index(row, 'p', out)}] += {term};")
    fill, operands = _biased(p, node, p.write(node.outputs[0]))
    p.emit(node, text.nest([], fill, add), **operands, **given)


def _plain_product(p: Program, node: ir.Node, y: Tensor) -> None:
    a, b, settings = p.read(node.inputs[0]), p.read(node.inputs[1]), walk.settings(node)
    left = (1, *a.shape) if len(a.shape) == 1 else a.shape
    right = (*b.shape, 1) if len(b.shape) == 1 else b.shape
    turns = [-1 if settings.get(key) else 1 for key in ("transA", "transB")]
    (m, k), n = left[-2:][:: turns[0]], right[-2:][:: turns[1]][1]
    batch = np.broadcast_shapes(left[:-2], right[:-2])
    loops, names = text.named("b", batch)
    starts = [
        text.index(names, text.broadcast_strides(shape, len(batch) + 2)[:-2])
        for shape in (left, right, (*batch, m, n))
    ]
    first = text.index(["i", "k"], [left[-1], 1][:: turns[0]])
    second = text.index(["k", "j"], [right[-1], 1][:: turns[1]])
    add = f"y[{starts[2]} + i * {n} + j] += xa[{starts[0]} + {first}] * xb[{starts[1]} + {second}];"
    body = f"memset(y, 0, {y.size} * sizeof *y);", text.nest([*loops, ("i", m), ("k", k), ("j", n)], add)
    p.emit(node, text.nest([], *body), y=y, xa=a, xb=b)


@rule("Gemm", "MatMul")
def dense(p: Program, node: ir.Node) -> None:
    alpha = walk.attribute(node, "alpha", 1.0)
    beta = walk.attribute(node, "beta", 1.0)
    term = walk.optional(node, 2)
    product, shape, bias = _product(p, node), p.shape(node.outputs[0]), fixed(term)
    if product and node.name not in p.layers and product.geometry.pixels < _FEW_ROWS:
        product = None
    if product and (term is None or (bias is not None and bias.size == (1, *bias.shape)[-1])):
        row = None if bias is None else beta * np.resize(bias, product.geometry.filters)
        return _multiply(p, node, product, row, None, alpha)
    last = term is None and alpha == 1
    y = p.write(node.outputs[0]) if last else p.scratch(shape, p.read(node.inputs[0]).dtype)
    if product:
        _multiply(p, node, product, None, y)
    else:
        _plain_product(p, node, y)
    if not last:
        formula = f"{text.literal(alpha)} * a" + f" + {text.literal(beta)} * b" * bool(term)
        apply(p, node, formula, [y, *([p.read(term)] if term else [])])
