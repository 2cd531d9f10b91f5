"""`nnarmor demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nnarmor.cli import common
from nnarmor.cli.common import Json, Seed, say
from nnarmor.cli.evaluate import print_evaluation
from nnarmor.cli.harden import print_hardened


def demo(
    out: Annotated[Path, Option("-o", "--out", help="The folder to write.")] = Path("demo"),
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Train, harden and evaluate a small digit reader, with no download."""
    from nnarmor.api.demo import demo

    with common.shown_warnings() as seen:
        result = demo(out, seed=seed)
    if json:
        common.print_json(result.to_dict(), seen)
        return
    print_hardened(result.hardened)
    say()
    print_evaluation(result.evaluation, camera=False)
    say()
    say(f"Open {result.report}, or try: nnarmor run {result.hardened_model} {' '.join(result.images)}")
