"""`nnarmor demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nnarmor.cli import common
from nnarmor.cli.build import print_built
from nnarmor.cli.common import Json, Seed, say


def demo(
    out: Annotated[Path, Option("-o", "--out", help="The folder to write.")] = Path("demo"),
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Run every stage on a small digit reader, with no download."""
    from nnarmor.api.demo import demo

    with common.shown_warnings() as seen:
        result = demo(out, seed=seed)
    if json:
        common.print_json(result.to_dict(), seen)
        return
    print_built(result.built)
    say()
    say(f"Open {result.report}, or try: nnarmor run {result.hardened_model} {' '.join(result.images)}")
