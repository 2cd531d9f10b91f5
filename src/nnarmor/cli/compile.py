"""`nnarmor compile`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nnarmor.cli import common
from nnarmor.cli.common import Compiler, Json, Model, Prefix, megabytes


@common.reads_images
def compile(
    model: Model,
    out: Annotated[Path, Option("-o", "--out", help="The folder to write.", show_default=False)],
    plan: Annotated[Path | None, Option(help="A plan from nnarmor protect.")] = None,
    prefix: Prefix = "nnarmor",
    cc: Compiler = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Turn a model into C source, libraries and an executable."""
    from nnarmor.api.compile import compile

    with common.shown_warnings() as seen:
        c = compile(model, out, plan=plan, prefix=prefix, cc=cc, **options)
    if json:
        common.print_json(c.to_dict(), seen)
        return
    checked = (
        "not run here"
        if c.largest_difference is None
        else f"within {c.largest_difference:.1g} of ONNX Runtime's"
    )
    common.table(
        [
            (
                "protection",
                f"{c.pattern}, in {c.protected_layers} of {c.layers} layers" if c.pattern else "none",
            ),
            ("memory", f"{megabytes(c.weight_bytes)} of weights, and an arena of {megabytes(c.arena_bytes)}"),
            ("outputs", checked),
        ]
    )
    common.wrote(f"{out}: model, libmodel.so, libmodel.a, model.h and their source")
