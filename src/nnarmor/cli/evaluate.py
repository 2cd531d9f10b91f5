"""`nnarmor evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from nnarmor.base.errors import InputError
from nnarmor.cli import common
from nnarmor.cli.common import ATTACKS, Json, Model, Queries, Seed, megabytes, number, say, show

if TYPE_CHECKING:
    from nnarmor.evaluation.summary import Evaluation


def print_evaluation(e: "Evaluation") -> None:
    sets = [e.clean, *e.sets]
    columns = {
        "set": [one.name for one in sets],
        "images": [f"{one.images:,}" for one in sets],
        "alarms": [show(one.alarms) for one in sets],
        "AUROC": [show(one.auroc, ".3f") for one in sets],
        "attack won": [show(one.attack_success) for one in sets],
        "wrong answers with no alarm": [show(one.silent) for one in sets],
    }
    common.columns(columns)
    if e.baselines:
        names = [one.name for one in sets[1:] if one.severity in (None, 3)]
        rows = [
            [
                b.name,
                f"{b.false_alarm:.1%}",
                *(f"{r.value:.1%}" if (r := b.detected[n]) else "-" for n in names),
                f"{b.time:.2f}",
            ]
            for b in e.baselines
        ]
        say()
        common.table([["detector", "false alarms", *names, "time"], *rows])
        say()
    if v := e.video:
        say(
            f"video: {show(v.alarms_per_hour, ',.1f')} alarms an hour on {v.k} of {v.n} frames, "
            f"in {60 * v.hours:.3g} minutes"
        )
        for name, delay in v.delays.items():
            after = (
                f", after {delay.median_seconds:.2g} s (at worst {delay.worst_seconds:.2g})"
                if delay.median_seconds
                else ""
            )
            say(
                f"video: {name} is detected in {show(delay.detected)} of {delay.recordings} recordings{after}"
            )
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
    attack: Annotated[list[str] | None, Option(metavar="SPEC", help=f"{ATTACKS} Repeatable.")] = None,
    camera: Annotated[bool, Option("--camera", help="Seven camera faults at five severities.")] = False,
    baselines: Annotated[bool, Option("--baselines", help="Compare with ten published detectors.")] = False,
    calibration: Annotated[Path | None, Option(help="To fit them on. [default: half of --data]")] = None,
    fps: Annotated[
        str | None, Option(metavar="RATE", help="The images are frames, a subfolder a recording.")
    ] = None,
    window: Annotated[str | None, Option(metavar="K,N", help="Alarm on K of the last N frames.")] = None,
    queries: Queries = None,
    samples: Annotated[int, Option(help="The most images to attack, or to give camera faults.")] = 1000,
    report: Annotated[Path | None, Option(help="Write an HTML report.")] = None,
    seed: Seed = 0,
    json: Json = False,
    **options: Any,
) -> None:
    """Measure false alarms, detection and cost."""
    from nnarmor.api.evaluate import evaluate

    named = _named(anomalies or [])
    frames: Any = window and common.parse_numbers(window.replace("/", ","), "--window")
    common.refuse_overwriting([report], [model, data, calibration, *named.values()])
    with common.shown_warnings() as seen:
        result = evaluate(
            model,
            data,
            anomalies=named,
            attack=attack or (),
            camera=camera,
            baselines=baselines,
            calibration=calibration,
            fps=number(fps, "--fps"),
            window=frames,
            queries=queries,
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
