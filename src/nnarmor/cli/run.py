"""`nnarmor run`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnarmor.base.errors import InputError
from nnarmor.cli import common
from nnarmor.cli.common import Json, Model

if TYPE_CHECKING:
    from nnarmor.api.run import Run


def _row(result: "Run", i: int) -> dict[str, str]:
    row = {"image": result.name[i]}
    if result.label is not None and result.confidence is not None:
        known = math.isfinite(result.confidence[i])
        row["answer"] = result.label[i] if known else "-"
        row["confidence"] = f"{result.confidence[i]:.1%}" if known else "-"
    if result.alarm is not None and result.score is not None:
        why = [f"{r.check} ({', '.join(r.layers)})" if r.layers else r.check for r in result.reasons[i]]
        row |= {
            "alarm": "ALARM" if result.alarm[i] else "no",
            "score": f"{result.score[i]:.3g}",
            "why": "; ".join(why),
        }
    return row


@common.reads_images
def run(
    model: Model,
    inputs: Annotated[
        list[Path], typer.Argument(metavar="INPUT...", help="Images, folders, arrays or CSV files.")
    ],
    fail_on_alarm: Annotated[
        bool, typer.Option("--fail-on-alarm", help="Exit with 1 if an image alarms or cannot be read.")
    ] = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Give each image's answer and alarm, and why it alarmed."""
    from nnarmor.api.run import run

    with common.shown_warnings() as seen:
        result = run(model, inputs, **options)
    if fail_on_alarm and result.alarm is None:
        raise InputError(f"{model} has no sanitizer, so it can never alarm: run nnarmor harden on it first.")
    if json:
        common.print_json(result.to_dict(), seen)
    else:
        rows = [_row(result, i) for i in range(len(result.name))]
        common.table([list(rows[0]), *(list(row.values()) for row in rows)])
    if fail_on_alarm and result.alarm is not None and (result.alarm.any() or result.skipped):
        raise typer.Exit(1)
