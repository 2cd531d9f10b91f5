"""Flags and printing that every command shares. Nothing heavy is imported here, so that --help is quick."""

import functools
import inspect
import json
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnarmor.base.errors import InputError, NnarmorWarning
from nnarmor.base.text import parse_number, parse_numbers, printable

if TYPE_CHECKING:
    from nnarmor.base.rates import Estimate
    from nnarmor.runtime.timing import Cost

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]
Seed = Annotated[int, typer.Option(min=0, help="Seed for all random choices.")]
Model = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL", help="An ONNX, .pt2, .keras, .h5 or Darknet .cfg file.", show_default=False
    ),
]
Report = Annotated[Path | None, typer.Option(help="Write an HTML report.")]
MinScore = Annotated[float, typer.Option(help="The least score of a detector's box.")]
Overlap = Annotated[float, typer.Option(help="The IoU from which the weaker of two boxes is dropped.")]
Device = Annotated[
    str, typer.Option(metavar="cpu|cuda|shim", help="The shim runs the CUDA source on the CPU.")
]
Prefix = Annotated[str, typer.Option(help="In place of nnarmor, in the C names.")]
Compiler = Annotated[
    str | None, typer.Option(metavar="COMMAND", help="The C compiler, also a cross-compiler.")
]
Queries = Annotated[int | None, typer.Option(help="For each image, in the square attack. [default: 500]")]
ATTACKS = "pgd:8/255, minimal:8/255, adaptive:8/255, square:0.3 or broken."
Clip = Annotated[bool, typer.Option(help="Hold perturbed images to the pixel range.")]

_NUMBERS = {
    "pixel_range": ("LOW,HIGH", "What the model takes for black and white. [default: 0,1]"),
    "mean": ("M[,M,M]", "Subtracted from each channel, after --pixel-range."),
    "std": ("S[,S,S]", "Divides each channel, after --mean."),
    "size": ("H,W", "Image size, for a model that takes any. [default: the first image's]"),
    "float_range": (
        "LOW,HIGH",
        "Read float arrays as pixels in this range; otherwise they pass as they are.",
    ),
}
_READ_FLAGS: dict[str, Any] = {
    **{
        name: Annotated[str | None, typer.Option(metavar=form, help=text)]
        for name, (form, text) in _NUMBERS.items()
    },
    "bgr": Annotated[bool | None, typer.Option(help="The model takes blue, green, red.", show_default=False)],
    "resize": Annotated[
        str | None, typer.Option(metavar="stretch|letterbox|crop", help="[default: stretch]")
    ],
    "classes": Annotated[Path | None, typer.Option(help="A text file of class names, in label order.")],
    "output": Annotated[str | None, typer.Option(help="The model's output that holds its answer.")],
    "task": Annotated[
        str | None, typer.Option(metavar="classify|detect|segment|values", help="[default: by the outputs]")
    ],
    "weights": Annotated[Path | None, typer.Option(help="A Darknet model's weights. [default: beside it]")],
}


def reads_images(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the preprocessing flags. It receives them, parsed, as `**options`."""

    @functools.wraps(command)
    def parsed(**arguments: Any) -> None:
        for name in _NUMBERS:
            if (text := arguments[name]) is not None:
                numbers = parse_numbers(
                    text.replace("x", ",") if name == "size" else text, f"--{name.replace('_', '-')}"
                )
                arguments[name] = numbers * 2 if name == "size" and len(numbers) == 1 else numbers
        command(**arguments)

    own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
    added = [
        inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=a)
        for n, a in _READ_FLAGS.items()
    ]
    parsed.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
    parsed.__annotations__ = {p.name: p.annotation for p in own + added}
    return parsed


def number(text: str | None, flag: str) -> float | None:
    return None if text is None else parse_number(text, flag)


def refuse_overwriting(outputs: Iterable[Path | None], others: Iterable[Path | None]) -> None:
    taken = {path.resolve() for path in others if path}
    for path in outputs:
        if path and path.resolve() in taken:
            raise InputError(f"{path} is given twice, and writing it would lose a file: choose another name.")
        taken |= {path.resolve()} if path else set()


def say(line: str = "", error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)


@contextmanager
def shown_warnings() -> Iterator[list[str]]:
    """Print each of our warnings once, as one line, and collect them for the JSON."""
    seen: list[str] = []

    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if category is NnarmorWarning and str(message) not in seen:
            seen.append(str(message))
            say(f"warning: {message}", error=True)

    with warnings.catch_warnings():
        warnings.simplefilter("always", NnarmorWarning)
        warnings.showwarning = show
        yield seen


def print_json(fields: dict[str, Any], seen: list[str]) -> None:
    print(json.dumps({**fields, "warnings": seen}, allow_nan=False))


def show(estimate: "Estimate | None", form: str = ".1%") -> str:
    return estimate.show(form) if estimate else "-"


def show_cost(cost: "Cost") -> str:
    base = f"{1000 * cost.plain_seconds:.3g} ms (batch {cost.batch}, one thread)"
    return f"{cost.ratio.show('.2f')} times the plain model's {base}"


def megabytes(count: int) -> str:
    return f"{count / 1e6:.2f} MB"


def table(rows: Iterable[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def columns(titled: dict[str, list[str]]) -> None:
    """A table without the columns that are empty."""
    table(zip(*([title, *cells] for title, cells in titled.items() if set(cells) != {"-"}), strict=True))


def wrote(*paths: object) -> None:
    for path in filter(None, paths):
        say(f"wrote {path}")
