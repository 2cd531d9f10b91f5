"""`nnarmor harden`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from nnarmor.base.files import check_writable
from nnarmor.base.text import parse_number, parse_numbers
from nnarmor.cli import common
from nnarmor.cli.common import Json, Model, Seed, megabytes, show

if TYPE_CHECKING:
    from nnarmor.api.harden import Hardened


def print_hardened(h: "Hardened") -> None:
    second = f"; second pass: {h.second_pass}" if h.second_pass else ""
    same = f"within {h.unchanged.largest_difference:.1g}" if h.unchanged.largest_difference else "bit for bit"
    rows = [
        ("sanitizer", f"{h.sanitizer}: {', '.join(h.checks)}{second}"),
        ("watches", f"{h.layers} layers, {h.neurons:,} neurons; fitted on {h.fitting_images:,} images"),
        ("false alarms", f"{h.false_alarm:.2%} of {h.threshold_images:,} held-out images"),
    ]
    if h.expected_false_alarm:
        rows.append(("", f"expect at most {show(h.expected_false_alarm, '.2%')} on new images like those"))
    against = " from the int8 model's" if h.int8 else ""
    rows.append(("answers", f"unchanged{against}, {same}, on {h.unchanged.images} images"))
    if h.int8:
        lost = "no labels to measure accuracy"
        if h.int8.accuracy_lost is not None:
            lost = f"accuracy {h.int8.accuracy:.2%}, {100 * h.int8.accuracy_lost:.2f} points lost"
        rows.append(("int8", f"{h.int8.answers_changed:.2%} of {h.int8.images:,} answers changed; {lost}"))
    rows.append(("time", common.show_cost(h.cost)))
    rows.append(("size", f"{megabytes(h.bytes)}, from {megabytes(h.plain_bytes)}"))
    common.table(rows)


@common.reads_images
def harden(
    model: Model,
    out: Annotated[Path, Option("-o", "--out", help="The hardened model to write.", show_default=False)],
    data: Annotated[Path | None, Option(help="Normal images: a folder, .npz, .npy or CSV.")] = None,
    validation: Annotated[
        Path | None, Option(help="Images like deployment, unseen in training; they set the threshold.")
    ] = None,
    sanitizer: Annotated[str | None, Option(metavar="default|forward|backward|hybrid")] = None,
    false_alarm: Annotated[
        str | None, Option(metavar="RATE", help="The share of normal images that may alarm. [default: 0.01]")
    ] = None,
    tolerance: Annotated[
        str | None, Option(metavar="SHARE", help="The paper's forward rule, such as 0.3.")
    ] = None,
    band: Annotated[
        str | None, Option(metavar="LOW,HIGH", help="The paper's backward rule, such as 1,99.5.")
    ] = None,
    norm: Annotated[str, Option(metavar="1|2|inf", help="The gradient's norm.")] = "1",
    layers: Annotated[str, Option(metavar="N|all", help="How many last layers the gradient covers.")] = "1",
    thorough: Annotated[
        bool, Option("--thorough", help="Add a second pass against minimal attacks; doubles the time.")
    ] = False,
    int8: Annotated[bool, Option("--int8", help="Quantise the model first.")] = False,
    prune: Annotated[
        str, Option(metavar="SHARE", help="Drop the checks of the layers with the smallest weights.")
    ] = "0",
    profile: Annotated[Path | None, Option(help="Harden from a saved profile, with no images.")] = None,
    save_profile: Annotated[Path | None, Option(help="Save what was recorded.")] = None,
    video: Annotated[bool, Option("--video", help="Subfolders are recordings: split by them.")] = False,
    seed: Seed = 0,
    json: Json = False,
    **options: Any,
) -> None:
    """Add runtime sanitizers to a model."""
    from nnarmor.api.harden import harden

    check_writable(out)
    common.refuse_overwriting([out, save_profile], [data, validation, profile])
    common.refuse_overwriting([save_profile], [model])
    if int8 or model.suffix != ".onnx":  # the model as it was would be gone
        common.refuse_overwriting([out], [model])
    with common.shown_warnings() as seen:
        result = harden(
            model,
            data,
            validation=validation,
            sanitizer=sanitizer,
            false_alarm=common.number(false_alarm, "--false-alarm"),
            tolerance=common.number(tolerance, "--tolerance"),
            band=None if band is None else parse_numbers(band, "--band"),
            norm=norm,
            layers=layers,
            thorough=thorough,
            int8=int8,
            prune=parse_number(prune, "--prune"),
            profile=profile,
            save_profile=save_profile,
            video=video,
            seed=seed,
            **options,
        )
    result.save(out)
    if json:
        common.print_json({**result.to_dict(), "out": str(out)}, seen)
    else:
        print_hardened(result)
        common.say(f"wrote {out}")
