"""Operators that only move elements.

Most need no rule of their own: ONNX Runtime runs them on a tensor of places, which shows where each result
comes from.
"""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from nnarmor.graph import walk
from nnarmor.graph.frozen import fixed
from nnarmor.native import text
from nnarmor.native.program import Program, Tensor, UnsupportedError, rule

# They share their input's memory.
VIEWS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Dropout")


@rule(*VIEWS, fixed_from=1)
def view(p: Program, node: ir.Node) -> None:
    if node.op_type == "Dropout" and np.any(fixed(walk.optional(node, 2))):
        raise UnsupportedError("in training mode")
    p.tensors[walk.name_of(node.outputs[0])] = replace(p.read(node.inputs[0]), shape=p.shape(node.outputs[0]))


def _copy(p: Program, node: ir.Node, x: Tensor, y: Tensor, places: np.ndarray, fill: float) -> None:
    """`places` has y's shape, and holds -1 where nothing is copied."""
    blank = text.nest([("i", y.size)], f"y[i] = {text.literal(fill, y.dtype)};") if (places < 0).any() else ""
    if not (places >= 0).any():
        return p.emit(node, blank, y=y)
    axes = range(places.ndim)
    spans = [np.flatnonzero((places >= 0).any(tuple(set(axes) - {axis}))) for axis in axes]
    box, steps = places[tuple(slice(span[0], span[-1] + 1) for span in spans)], text.strides(y.shape)
    start = int(box.flat[0])
    corner = sum(int(span[0]) * step for span, step in zip(spans, steps, strict=True))
    lines = [box.flat[::step][:n] - start for n, step in zip(box.shape, text.strides(box.shape), strict=True)]
    if (box < 0).any() or not np.array_equal(box, start + sum(np.ix_(*lines))):
        copy = f"y[i] = places[i] < {x.size}u ? x[places[i]] : {text.literal(fill, y.dtype)};"
        return p.emit(
            node, text.nest([("i", y.size)], copy), y=y, x=x, places=p.constant(places.astype(np.uint32))
        )
    even = [np.array_equal(line, line[:2].sum() * np.arange(len(line))) for line in lines]
    if all(even):
        loops, (to, source) = text.merged(box.shape, [steps, [int(line[:2].sum()) for line in lines]])
        tables = []
    else:
        loops, names = text.named("i", box.shape)
        tables = [
            f"static const int32_t at{a}[] = {{{', '.join(map(str, lines[a]))}}};"
            for a in axes
            if not even[a]
        ]
        terms = [names[a] if even[a] else f"at{a}[{names[a]}]" for a in axes]
        to = text.index(names, steps)
        source = text.index(terms, [int(lines[a][:2].sum()) if even[a] else 1 for a in axes])
    copy = f"y[{to}{f' + {corner}' * bool(corner)}] = x[{source}{f' + {start}' * bool(start)}];"
    p.emit(node, text.nest([], *tables, blank, text.nest(loops, copy)), y=y, x=x)


@rule("Transpose", "Slice", "Pad", "Expand", "Tile", "Split", "DepthToSpace", "SpaceToDepth", fixed_from=1)
def move(p: Program, node: ir.Node) -> None:
    x = p.read(node.inputs[0])
    rest = [fixed(v) for v in node.inputs[1:]]
    settings = walk.settings(node)
    fill = 0.0
    if node.op_type == "Pad":
        fill = settings.pop("value", 0)
        if len(rest) > 1 and rest[1] is not None:
            fill, rest[1] = rest[1].item(), None
    numbered = np.arange(1, x.size + 1, dtype=np.float32 if x.size < 2**24 else np.float64).reshape(x.shape)
    results = p.frozen.evaluate(node.op_type, [numbered, *rest], settings, len(node.outputs))
    for value, result in zip(node.outputs, results, strict=True):
        places = result.astype(np.int64) - 1
        if value.name not in p.frozen.facts:
            continue
        if np.array_equal(places.ravel(), np.arange(x.size)):
            p.tensors[walk.name_of(value)] = replace(x, shape=places.shape)
        else:
            _copy(p, node, x, p.write(value), places, fill)


@rule("Concat")
def concat(p: Program, node: ir.Node) -> None:
    y, start = p.write(node.outputs[0]), 0
    outer = math.prod(y.shape[: walk.attribute(node, "axis")])
    for x in (x for x in map(p.read, node.inputs) if x.size):
        row = x.size // outer
        copy = f"memcpy(y + i * {y.size // outer} + {start}, x + i * {row}, {row} * sizeof *x);"
        p.emit(node, text.nest([("i", outer)], copy), y=y, x=x)
        start += row


@rule("Gather")
def gather(p: Program, node: ir.Node) -> None:
    """An index out of range, as a fault could make one, reads the nearest row."""
    x, at, y = p.read(node.inputs[0]), p.read(node.inputs[1]), p.write(node.outputs[0])
    axis = walk.attribute(node, "axis", 0) % len(x.shape)
    length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    body = (
        f"const int64_t row = at[j] < 0 ? at[j] + {length} : at[j];",
        f"memcpy(y + (i * {at.size} + j) * {inner}, "
        f"x + (i * {length} + CLAMP(row, 0, {length - 1})) * {inner}, {inner} * sizeof *x);",
    )
    p.emit(node, text.nest([("i", math.prod(x.shape[:axis])), ("j", at.size)], *body), y=y, x=x, at=at)


def _blend(p: Program, node: ir.Node, x: Tensor, y: Tensor, axis: int, matrix: np.ndarray) -> None:
    """Along one axis, with the weights (inputs, results)."""
    taps = int((matrix != 0).sum(0).max())
    sources = np.argsort(matrix == 0, 0, kind="stable")[:taps]
    weights, inner = np.take_along_axis(matrix, sources, 0).T, math.prod(x.shape[axis + 1 :])
    table = f"static const int32_t at[] = {{{', '.join(map(str, sources.T.ravel()))}}};"
    term = f"sum += weights[j * {taps} + t] * x[(i * {x.shape[axis]} + at[j * {taps} + t]) * {inner} + k];"
    body = (
        "float sum = 0;",
        text.nest([("t", taps)], term),
        f"y[(i * {y.shape[axis]} + j) * {inner} + k] = sum;",
    )
    loops = [("i", math.prod(x.shape[:axis])), ("j", y.shape[axis]), ("k", inner)]
    p.emit(node, text.nest([], table, text.nest(loops, *body)), y=y, x=x, weights=p.constant(weights))


@rule("Resize", "Upsample", fixed_from=1)
def resize(p: Program, node: ir.Node) -> None:
    """Interpolation acts on each axis alone, so its weights show in the answer to a unit matrix."""
    settings, x, shape = walk.settings(node), p.read(node.inputs[0]), p.shape(node.outputs[0])
    if settings.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise UnsupportedError("with tf_crop_and_resize")
    if settings.get("mode", "nearest") == "nearest":
        return move(p, node)
    if len(shape) != 4 or shape[:2] != x.shape[:2] or x.dtype != np.float32:
        raise UnsupportedError("other than of the height and width of float32 images")
    for axis in (2, 3):
        length, rest = x.shape[axis], [fixed(value) for value in node.inputs[1:]]
        if len(rest) == 3 and rest[2] is not None and rest[2].size:
            places = [a % 4 for a in settings.get("axes", range(4))]
            rest[2] = np.array(
                [{0: 1, 1: length}.get(a, n) for a, n in zip(places, rest[2], strict=True)], np.int64
            )
        units = np.expand_dims(np.eye(length, dtype=np.float32)[None], 5 - axis)
        probe = np.ascontiguousarray(np.broadcast_to(units, (1, length, *p.shape(node.inputs[0])[2:])))
        [answer] = p.frozen.evaluate(node.op_type, [probe, *rest], settings, 1)
        y = p.write(node.outputs[0]) if axis == 3 else p.scratch((*shape[:3], x.shape[3]))
        _blend(p, node, x, y, axis, answer[0].take(0, 4 - axis))
        x = y
