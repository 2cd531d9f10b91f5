"""`nnarmor train`."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nnarmor.base.files import check_writable
from nnarmor.cli import common
from nnarmor.cli.common import Clip, Json, Model, Seed, number
from nnarmor.cli.verify import PROPERTIES, print_verification


@common.reads_images
def train(
    model: Model,
    data: Annotated[Path, Option(help="Labelled training images.", show_default=False)],
    property: Annotated[str, Option(metavar="SPEC", help=PROPERTIES, show_default=False)],
    out: Annotated[Path, Option("-o", "--out", help="An .onnx file; for a Keras model also .keras or .h5.")],
    epochs: Annotated[int | None, Option(help="[default: by the number of images]")] = None,
    method: Annotated[str, Option(metavar="mtl-ibp|paper|plain", help="The loss.")] = "mtl-ibp",
    domain: Annotated[
        str | None, Option(metavar="box|hybrid|zonotope|linear", help="[default: box for linf, else hybrid]")
    ] = None,
    from_scratch: Annotated[bool, Option("--from-scratch", help="Draw new weights first.")] = False,
    train_radius: Annotated[
        str | None, Option(metavar="R", help="[default: a little above the property's]")
    ] = None,
    robust_weight: Annotated[str | None, Option(metavar="W", help="The bounds' weight in the loss.")] = None,
    learning_rate: Annotated[str | None, Option(metavar="RATE", help="Adam's highest.")] = None,
    weight_decay: Annotated[
        str | None, Option(metavar="RATE", help="L2, on all weights. [default: 0]")
    ] = None,
    batch_size: Annotated[int | None, Option(help="Over all processes together.")] = None,
    augment: Annotated[
        str | None, Option(metavar="none|shift,mirror", help="[default: shift for colour images]")
    ] = None,
    clip: Clip = True,
    validation: Annotated[Path | None, Option(help="Images to verify at the end.")] = None,
    checkpoint: Annotated[
        Path | None, Option(help="Kept at the end. [default: OUT.checkpoint, removed at the end]")
    ] = None,
    device: Annotated[str, Option(metavar="cpu|cuda")] = "cpu",
    seed: Seed = 0,
    json: Json = False,
    **options: Any,
) -> None:
    """Train a model to be provably robust. The same command resumes a run that was stopped."""
    from nnarmor.api.train import train
    from nnarmor.certify.training.trainee import check_output
    from nnarmor.formats.exports import is_keras_file

    check_writable(out)
    check_output(out, not model.is_file() or is_keras_file(model))
    state = checkpoint or out.with_name(f"{out.name}.checkpoint")
    common.refuse_overwriting([out, state], [model, data, validation])
    with common.shown_warnings() as seen:
        result = train(
            model,
            data,
            property,
            epochs=epochs,
            method=method,
            domain=domain,
            from_scratch=from_scratch,
            train_radius=number(train_radius, "--train-radius"),
            robust_weight=number(robust_weight, "--robust-weight"),
            learning_rate=number(learning_rate, "--learning-rate"),
            weight_decay=number(weight_decay, "--weight-decay"),
            batch_size=batch_size,
            augment=augment,
            clip=clip,
            validation=validation,
            checkpoint=state,
            device=device,
            seed=seed,
            **options,
        )
    result.save(out)
    if result.processes > 1 and os.environ.get("RANK") != "0":
        return
    if checkpoint is None:
        state.unlink(missing_ok=True)
    if json:
        common.print_json({**result.to_dict(), "out": str(out)}, seen)
        return
    s, resumed = result.settings, f", resumed at step {result.resumed_at:,}" if result.resumed_at else ""
    common.table(
        [
            ("trained", f"{s.epochs} epochs of {result.images:,} images in {result.seconds:.0f} s{resumed}"),
            (
                "method",
                f"{s.method} in {s.domain}, at radius {s.train_radius:.3g}, weight {s.robust_weight:.2g}",
            ),
            ("last epoch", f"loss {result.history[-1].loss:.3f}"),
        ]
    )
    if result.validation:
        print_verification(result.validation)
    common.say(
        f"wrote {out}" + ("" if result.validation else "; nothing is proved until you run nnarmor verify")
    )
