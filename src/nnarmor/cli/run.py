"""`nnarmor run`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnarmor.base.errors import InputError
from nnarmor.cli import common
from nnarmor.cli.common import Json, MinScore, Model, Overlap

if TYPE_CHECKING:
    from nnarmor.api.run import Run


def _row(result: "Run", i: int) -> dict[str, str]:
    row = {"image": result.name[i]}
    if result.label is not None and result.confidence is not None:
        known = math.isfinite(result.confidence[i])
        row["answer"] = result.label[i] if known else "-"
        row["confidence"] = f"{result.confidence[i]:.1%}" if known else "-"
    elif result._words is not None and len(result._words) == len(result.name):
        row["answer"] = result._words[i]
    if result.fault is not None:
        row["fault"] = "FAULT" if result.fault[i] else "no"
    if result.alarm is not None and result.score is not None:
        why = [f"{r.check} ({', '.join(r.layers)})" if r.layers else r.check for r in result.reasons[i]]
        row |= {
            "alarm": "ALARM" if result.alarm[i] else "no",
            "score": f"{result.score[i]:.3g}",
            "why": "; ".join(why),
        }
    return row


def _boxes(result: "Run") -> list[list[str]]:
    return [
        [
            name,
            box.label,
            f"{box.score:.3f}",
            f"{box.x:.1f}, {box.y:.1f}",
            f"{box.width:.1f}×{box.height:.1f}",
        ]
        for name, boxes in zip(result.name, result.boxes or [], strict=True)
        for box in boxes
    ]


@common.reads_images
def run(
    model: Model,
    inputs: Annotated[
        list[Path], typer.Argument(metavar="INPUT...", help="Images, folders, arrays or CSV files.")
    ],
    fail_on_alarm: Annotated[
        bool, typer.Option("--fail-on-alarm", help="Exit with 1 on an alarm, a fault or an unreadable image.")
    ] = False,
    draw: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Draw boxes and masks into this folder.")
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="cpu|cuda|shim", help="Where the layers run.")] = None,
    min_score: MinScore = 0.5,
    overlap: Overlap = 0.45,
    json: Json = False,
    **options: Any,
) -> None:
    """Give each image's answer and alarm, and why it alarmed."""
    from nnarmor.api.run import run

    with common.shown_warnings() as seen:
        result = run(model, inputs, draw=draw, device=device, min_score=min_score, overlap=overlap, **options)
    if fail_on_alarm and result.alarm is None and result.fault is None:
        raise InputError(f"{model} has no sanitizer, so it can never alarm: run nnarmor harden on it first.")
    if json:
        common.print_json(result.to_dict(), seen)
    else:
        rows = [_row(result, i) for i in range(len(result.name))]
        common.table([list(rows[0]), *(list(row.values()) for row in rows)])
        if result.boxes and any(result.boxes):
            common.say()
            common.table([["image", "class", "score", "centre", "size"], *_boxes(result)])
        common.wrote(draw)
    raised = any(flags is not None and flags.any() for flags in (result.alarm, result.fault))
    if fail_on_alarm and (raised or result.skipped):
        raise typer.Exit(1)
