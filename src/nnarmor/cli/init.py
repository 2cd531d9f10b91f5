"""`nnarmor init`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nnarmor.cli import common
from nnarmor.cli.common import Json, Model


def init(
    model: Model,
    out: Annotated[Path, Option("-o", "--out", help="The project file to write.")] = Path("nnarmor.toml"),
    data: Annotated[Path | None, Option(help="The training images.")] = None,
    test: Annotated[Path | None, Option(help="The images for the report.")] = None,
    json: Json = False,
) -> None:
    """Write a commented project file for a model."""
    from nnarmor.api.init import init

    with common.shown_warnings() as seen:
        result = init(model, out, data=data, test=test)
    if json:
        common.print_json(result.to_dict(), seen)
    else:
        common.say(f"wrote {out}: edit it, and run nnarmor build {out}")
