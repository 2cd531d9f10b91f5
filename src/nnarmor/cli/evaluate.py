"""`nnarmor evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from nnarmor.base.errors import InputError
from nnarmor.cli import common
from nnarmor.cli.common import Json, Model, Seed, megabytes, say, show

if TYPE_CHECKING:
    from nnarmor.evaluation.summary import Evaluation


def print_evaluation(e: "Evaluation", camera: bool = True) -> None:
    sets = [e.clean, *(one for one in e.sets if camera or not one.fault)]
    columns = {
        "set": [one.name for one in sets],
        "images": [f"{one.images:,}" for one in sets],
        "alarms": [show(one.alarms) for one in sets],
        "AUROC": [show(one.auroc, ".3f") for one in sets],
        "attack won": [show(one.attack_success) for one in sets],
        "wrong answers with no alarm": [show(one.silent) for one in sets],
    }
    common.columns(columns)
    for cost in e.cost:
        say(f"time: {common.show_cost(cost)}")
    say(f"size: {megabytes(e.bytes)}, beside {megabytes(e.plain_bytes)}. Brackets hold 95% intervals.")


def _named(specs: list[str]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for spec in specs:
        name, equals, path = spec.partition("=")
        name, path = (name, path) if equals and not Path(spec).exists() else (Path(spec).stem, spec)
        if not name or not path or name in named:
            raise InputError(
                f"--anomalies {spec} needs a name of its own and a path: write it like steel=steel.npz."
            )
        named[name] = Path(path)
    return named


@common.reads_images
def evaluate(
    model: Model,
    data: Annotated[Path, Option(help="Normal images that hardening did not use.", show_default=False)],
    anomalies: Annotated[
        list[str] | None, Option(metavar="NAME=PATH", help="Images that should alarm; repeatable.")
    ] = None,
    attack: Annotated[
        list[str] | None, Option(metavar="SPEC", help="pgd:8/255, minimal:8/255 or broken; repeatable.")
    ] = None,
    camera: Annotated[bool, Option("--camera", help="Seven camera faults at five severities.")] = False,
    samples: Annotated[int, Option(help="The most images to attack, or to give camera faults.")] = 1000,
    report: Annotated[Path | None, Option(help="Write an HTML report.")] = None,
    seed: Seed = 0,
    json: Json = False,
    **options: Any,
) -> None:
    """Measure false alarms, detection and cost."""
    from nnarmor.api.evaluate import evaluate

    named = _named(anomalies or [])
    common.refuse_overwriting([report], [model, data, *named.values()])
    with common.shown_warnings() as seen:
        result = evaluate(
            model,
            data,
            anomalies=named,
            attack=attack or (),
            camera=camera,
            samples=samples,
            report=report,
            seed=seed,
            **options,
        )
    if json:
        common.print_json(result.to_dict(), seen)
    else:
        print_evaluation(result)
        if report:
            say(f"wrote {report}")
