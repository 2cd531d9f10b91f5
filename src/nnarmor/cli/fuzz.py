"""`nnarmor fuzz`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nnarmor.cli import common
from nnarmor.cli.common import Json, Model, Report, Seed, number


@common.reads_images
def fuzz(
    model: Model,
    data: Annotated[Path, Option(help="The seeds.", show_default=False)],
    out: Annotated[Path, Option("-o", "--out", help="The search's folder.", show_default=False)],
    queries: Annotated[int | None, Option(help="Stop at this many, earlier runs included.")] = None,
    time: Annotated[str | None, Option(metavar="SECONDS", help="Stop this run then.")] = None,
    blind: Annotated[bool, Option("--blind", help="The same search with no feedback.")] = False,
    against: Annotated[
        Path | None, Option(metavar="MODEL", help="Look for disagreement with this build.")
    ] = None,
    replay: Annotated[Path | None, Option(metavar="DIR", help="Only try another search's findings.")] = None,
    shift: Annotated[str, Option(metavar="SHARE", help="The most, of the side.")] = "3/32",
    scale: Annotated[float, Option(help="The most, as a share.")] = 0.2,
    rotate: Annotated[float, Option(help="The most, in degrees.")] = 15,
    contrast: Annotated[float, Option(help="The most, as a share.")] = 0.4,
    brightness: Annotated[float, Option(help="The most, in pixel units.")] = 0.2,
    blur: Annotated[bool, Option(help="Allow one [1, 2, 1] blur.")] = True,
    samples: Annotated[int, Option(help="The most seeds to use.")] = 1000,
    report: Report = None,
    seed: Seed = 0,
    json: Json = False,
    **options: Any,
) -> None:
    """Search small natural changes for wrong answers. The same command resumes a search."""
    from nnarmor.api.fuzz import fuzz

    common.refuse_overwriting([out, report], [model, data, against, replay])
    with common.shown_warnings() as seen:
        f = fuzz(
            model,
            data,
            out,
            queries=queries,
            time=number(time, "--time"),
            blind=blind,
            against=against,
            replay=replay,
            shift=common.parse_number(shift, "--shift"),
            scale=scale,
            rotate=rotate,
            contrast=contrast,
            brightness=brightness,
            blur=blur,
            samples=samples,
            report=report,
            seed=seed,
            **options,
        )
    if json:
        common.print_json(f.to_dict(), seen)
        return
    rows = [("findings", f"{f.findings:,}, from {f.seeds_broken:,} of {f.seeds:,} seeds")]
    rows += [("with no alarm", f"{f.silent:,}")] if f.silent is not None else []
    rows += [("coverage", f"{f.coverage:.1%} of the neurons")] if f.coverage is not None else []
    speed = f", {f.queries_per_second:,.0f} a second" if f.queries_per_second else ""
    common.table([*rows, ("queries", f"{f.queries:,}{speed}")])
    common.wrote(out / "findings.npz", report)
