"""Sliding windows, as plain loops."""

from collections.abc import Sequence

import onnx_ir as ir

from nnarmor.graph import walk
from nnarmor.graph.windows import Window, window
from nnarmor.native import text
from nnarmor.native.program import Program, rule


def window_places(w: Window, size: Sequence[int], out: Sequence[int]) -> tuple[str, str]:
    """For result o and tap t: C that declares each place p, and the test that it lies inside `size`."""
    lines, tests = [], []
    for a, length in enumerate(size):
        lines.append(
            f"const ptrdiff_t p{a} = "
            f"{text.index([f'o{a}', f't{a}'], [w.strides[a], w.dilations[a]], -w.before[a])};"
        )
        last = (out[a] - 1) * w.strides[a] + (w.kernel[a] - 1) * w.dilations[a] - w.before[a]
        tests += [f"p{a} >= 0"] * (w.before[a] > 0) + [f"p{a} < {length}"] * (last >= length)
    return "\n".join(lines), " && ".join(tests) or "1"


def plane_index(channel: str, stem: str, size: Sequence[int]) -> str:
    return text.index([f"({channel})", *text.named(stem, size)[1]], text.strides([1, *size]))


@rule("MaxPool", "AveragePool")
def pool(p: Program, node: ir.Node) -> None:
    x, y, settings = p.read(node.inputs[0]), p.write(node.outputs[0]), walk.settings(node)
    size, out = x.shape[2:], y.shape[2:]
    w = window(settings, size, settings["kernel_shape"])
    (places, inside), value = window_places(w, size, out), f"x[{plane_index('c', 'p', size)}]"
    if node.op_type == "MaxPool":
        start = f"{x.type} s = {text.extreme(x.dtype, False)};"
        step = f"if ({inside}) s = MOST(s, {value});"
        result = "s"
    else:
        padded = " && ".join(f"p{a} < {n + w.after[a]}" for a, n in enumerate(size))
        counted = padded if settings.get("count_include_pad") else inside
        start = f"{x.type} s = 0, n = 0;"
        step = f"if ({inside}) s += {value};\nn += {counted};"
        result = "s / n"
    body = (
        start,
        text.nest(text.named("t", w.kernel)[0], places, step),
        f"y[{plane_index('c', 'o', out)}] = {result};",
    )
    p.emit(node, text.nest([("c", x.shape[0] * x.shape[1]), *text.named("o", out)[0]], *body), y=y, x=x)
