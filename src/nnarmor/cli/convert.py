"""`nnarmor convert`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nnarmor.base.files import check_writable
from nnarmor.cli import common
from nnarmor.cli.common import Json, Model


@common.reads_images
def convert(
    model: Model,
    out: Annotated[Path, Option("-o", "--out", help="The ONNX file to write.", show_default=False)],
    json: Json = False,
    **options: Any,
) -> None:
    """Write a model as ONNX, with its preprocessing."""
    from nnarmor.api.convert import convert

    check_writable(out)
    common.refuse_overwriting([out], [model])
    with common.shown_warnings() as seen:
        result = convert(model, **options)
    result.save(out)
    if json:
        common.print_json({**result.to_dict(), "out": str(out)}, seen)
        return
    common.table(
        (kind, name, "×".join(str(length or "any") for length in shape or ()))
        for kind, values in (("input", result.inputs), ("output", result.outputs))
        for name, shape in values.items()
    )
    common.say(f"wrote {out} (opset {result.opset}, {common.megabytes(result.bytes)})")
