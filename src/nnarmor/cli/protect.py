"""`nnarmor protect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from nnarmor.cli import common
from nnarmor.cli.common import Compiler, Device, Json, Model, Prefix, Report, Seed, number, say, show

if TYPE_CHECKING:
    from nnarmor.protection.results import Protected


def print_protected(p: "Protected") -> None:
    tallies = {t.layer: t for t in p.campaign.tallies if t.site == "weights"}
    common.columns(
        {
            "layer": [one.name for one in p.layers],
            "diagnostic": [one.diagnostic or "none" for one in p.layers],
            "adds, ms": [f"{1000 * one.seconds:.2g}" for one in p.layers],
            "all flips, at least": [
                "-" if x.lower_bound is None else f"{x.lower_bound:.1%}" for x in p.layers
            ],
            "dangerous flips flagged": [
                f"{t.detected} of {t.detected + t.undetected}" for t in tallies.values()
            ],
        }
    )
    say()
    rows = [
        (
            site,
            f"{show(one.coverage)} of {one.dangerous} dangerous faults flagged; "
            f"at least {one.lower_bound:.1%}",
        )
        for site, one in p.campaign.sites.items()
    ]
    rows += [
        ("all weight flips", f"{show(p.campaign.all_flips)} flagged"),
        ("time", common.show_cost(p.cost)),
    ]
    if p.test_cost:
        often = f"; once in {p.runs_per_test:,} runs makes {p.overhead:.3f} in all" if p.runs_per_test else ""
        rows.append(("self-test", f"{p.test_cost:.2f} plain runs{often}"))
    common.table([*rows, ("range shown", p.within_reach)])


@common.reads_images
def protect(
    model: Model,
    data: Annotated[Path, Option(help="Normal images, for the checks and the campaign.", show_default=False)],
    out: Annotated[Path, Option("-o", "--out", help="An ONNX file, or a native folder.", show_default=False)],
    coverage: Annotated[str | None, Option(metavar="low|medium|high", help="From 60%, 90% or 99%.")] = None,
    sil: Annotated[int | None, Option(help="The safety integrity level, in place of --coverage.")] = None,
    hft: Annotated[int | None, Option(help="The hardware fault tolerance. [default: 0]")] = None,
    budget: Annotated[str | None, Option(metavar="RATIO", help="The most time, such as 1.05.")] = None,
    pattern: Annotated[str, Option(metavar="live|periodic|redundant")] = "live",
    target: Annotated[str | None, Option(metavar="onnx|native", help="[default: onnx]")] = None,
    device: Device = "cpu",
    safety_time: Annotated[
        str | None, Option(metavar="SECONDS", help="How soon a test must find a fault.")
    ] = None,
    campaign: Annotated[Path | None, Option(help="A folder from nnarmor inject.")] = None,
    diagnostics: Annotated[Path | None, Option(help="A file from nnarmor diagnostics.")] = None,
    faults: Annotated[
        int | None, Option(help="Dangerous faults to test with. [default: as the range needs]")
    ] = None,
    samples: Annotated[int, Option(help="The most images to use.")] = 64,
    prefix: Prefix = "nnarmor",
    cc: Compiler = None,
    plan: Annotated[Path | None, Option(help="Where to write the plan. [default: with the output]")] = None,
    fmeda: Annotated[Path | None, Option(help="Write the campaign's counts as CSV.")] = None,
    report: Report = None,
    seed: Seed = 0,
    json: Json = False,
    **options: Any,
) -> None:
    """Choose, apply and check protection against hardware faults."""
    from nnarmor.api.protect import protect

    common.refuse_overwriting([out, plan, fmeda, report], [model, data, campaign, diagnostics])
    with common.shown_warnings() as seen:
        result = protect(
            model,
            data,
            out,
            coverage=coverage,
            sil=sil,
            hft=hft,
            budget=number(budget, "--budget"),
            pattern=pattern,
            target=target,
            device=device,
            safety_time=number(safety_time, "--safety-time"),
            campaign=campaign,
            diagnostics=diagnostics,
            faults=faults,
            samples=samples,
            prefix=prefix,
            cc=cc,
            plan=plan,
            fmeda=fmeda,
            report=report,
            seed=seed,
            **options,
        )
    if json:
        common.print_json(result.to_dict(), seen)
    else:
        print_protected(result)
        common.wrote(out, result.plan, fmeda, report)
    for line in result.unmet:
        say(f"not met: {line}", error=True)
    if not result.met:
        raise typer.Exit(1)
