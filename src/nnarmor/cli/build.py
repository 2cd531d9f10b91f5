"""`nnarmor build`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nnarmor.cli import common
from nnarmor.cli.common import Json, say

if TYPE_CHECKING:
    from nnarmor.api.build import Built


def print_built(b: "Built") -> None:
    own = b.demands
    common.columns(
        {
            "figure": [one.name for one in own],
            "measured": [one.show(one.value) for one in own],
            "judged on": [one.show(one.judged) for one in own],
            "demand": ["" if one.wanted is None else f"{one.kind} {one.show(one.wanted)}" for one in own],
            "": [
                ("NOT MET" if not one.met else "" if one.wanted is None else "met") + f" {one.note}"
                for one in own
            ],
        }
    )
    say()
    say(f"ran {', '.join(b.ran) or 'no stage: all are up to date'}")
    common.wrote(b.artefact, b.fmeda, b.report)


def build(
    project: Annotated[Path, typer.Argument(metavar="PROJECT.toml", help="See nnarmor init.")] = Path(
        "nnarmor.toml"
    ),
    json: Json = False,
) -> None:
    """Run a project's stages, and write one report. Exits with 1 if a demand is not met."""
    from nnarmor.api.build import build

    with common.shown_warnings() as seen:
        result = build(project)
    if json:
        common.print_json(result.to_dict(), seen)
    else:
        print_built(result)
    if not result.met:
        raise typer.Exit(1)
