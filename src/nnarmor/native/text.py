"""Pieces of C. Users' names pass through `comment` or `string`, and so stay text."""

import math
import re
from collections.abc import Sequence

import numpy as np

TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"}
TYPES |= {f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)}

Loop = tuple[str, int]


def comment(text: object) -> str:
    return "/* " + re.sub(r"[^A-Za-z0-9 _.,:/()+=-]", "_", str(text))[:200] + " */"


def string(text: str) -> str:
    return (
        '"'
        + "".join(chr(c) if re.match(r"[A-Za-z0-9 _.:/-]", chr(c)) else f"\\{c:03o}" for c in text.encode())
        + '"'
    )


def literal(value: float, dtype: np.dtype | type = np.float32) -> str:
    kind = np.dtype(dtype)
    if kind.kind != "f":
        return "INT64_MIN" if value == -(2**63) else f"({int(value)}{'u' * (value >= 2**63)})"
    if not math.isfinite(value):
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"
    digits = np.format_float_scientific(kind.type(value), trim="0").replace("e+00", "") + "f" * (
        kind.itemsize == 4
    )
    return f"({digits})" if digits[0] == "-" else digits


def extreme(dtype: np.dtype, highest: bool) -> str:
    if dtype.kind == "f":
        return "INFINITY" if highest else "-INFINITY"
    ends = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return literal(ends[highest], dtype)


def strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def broadcast_strides(shape: Sequence[int], rank: int) -> list[int]:
    return [0] * (rank - len(shape)) + [step * (n > 1) for n, step in zip(shape, strides(shape), strict=True)]


def index(names: Sequence[str], steps: Sequence[int], start: int = 0) -> str:
    terms = [
        name if step == 1 else f"{name} * {step}" for name, step in zip(names, steps, strict=True) if step
    ]
    return " + ".join(terms + [str(start)] * bool(start)) or "0"


def nest(loops: Sequence[Loop], *body: str) -> str:
    text = "\n".join(filter(None, body))
    for name, count in reversed(loops):
        text = f"for (ptrdiff_t {name} = 0; {name} < {count}; {name}++) {{\n{indent(text)}\n}}"
    return text


def indent(text: str) -> str:
    return "\n".join("    " + line for line in text.split("\n"))


def named(stem: str, counts: Sequence[int]) -> tuple[list[Loop], list[str]]:
    loops = [(f"{stem}{axis}", count) for axis, count in enumerate(counts)]
    return loops, [name for name, _ in loops]


def merged(shape: Sequence[int], steps: Sequence[Sequence[int]]) -> tuple[list[Loop], list[str]]:
    """The fewest loops over `shape`, and each operand's index in them, given its step along each axis."""
    axes: list[tuple[int, list[int]]] = []
    for axis, count in enumerate(shape):
        own = [operand[axis] for operand in steps]
        if axes and axes[-1][1] == [step * count for step in own]:
            axes[-1] = axes[-1][0] * count, own
        elif count != 1:
            axes.append((count, own))
    loops, names = named("i", [count for count, _ in axes])
    return loops, [index(names, [own[operand] for _, own in axes]) for operand in range(len(steps))]
