"""`nnarmor attack`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nnarmor.base.files import check_writable
from nnarmor.cli import common
from nnarmor.cli.common import ATTACKS, Json, Model, Queries, Seed, show


@common.reads_images
def attack(
    model: Model,
    data: Annotated[Path, Option(help="The images to start from.", show_default=False)],
    attack: Annotated[str, Option(metavar="SPEC", help=ATTACKS, show_default=False)],
    out: Annotated[Path, Option("-o", "--out", help="The .npz for the inputs that won.", show_default=False)],
    queries: Queries = None,
    gate: Annotated[bool, Option("--gate", help="Send the queries through nnarmor.Gate.")] = False,
    memory: Annotated[int | None, Option(help="The gate's; 0 leaves only the sanitizer.")] = None,
    samples: Annotated[int, Option(help="The most images to attack.")] = 1000,
    seed: Seed = 0,
    json: Json = False,
    **options: Any,
) -> None:
    """Attack your own model, and write the inputs that won."""
    from nnarmor.api.attack import attack as run_attack

    check_writable(out)
    common.refuse_overwriting([out], [model, data])
    with common.shown_warnings() as seen:
        a = run_attack(
            model,
            data,
            attack,
            queries=queries,
            gate=gate,
            memory=memory,
            samples=samples,
            seed=seed,
            **options,
        )
    a.save(out)
    if json:
        common.print_json({**a.to_dict(), "out": str(out)}, seen)
        return
    rows = [("won", f"{a.wins:,} of {a.tried:,}: {show(a.success)}")]
    rows += [("with no alarm", show(a.silent))] if a.silent else []
    rows += [("queries", f"{a.queries:,}")] if a.queries else []
    rows += [("gate", ", ".join(f"{why} {count:,}" for why, count in a.gate.items()))] if a.gate else []
    common.table(rows)
    common.wrote(out)
