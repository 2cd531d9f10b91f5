"""`nnarmor inject`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from nnarmor.cli import common
from nnarmor.cli.common import Json, MinScore, Model, Overlap, Report, Seed, number, say, show

if TYPE_CHECKING:
    from nnarmor.faults.results import Campaign


def print_campaign(c: "Campaign") -> None:
    layers = c.layers
    common.columns(
        {
            "layer": [one.name for one in layers],
            "M×N×K": [f"{one.m}×{one.n}×{one.k}" for one in layers],
            "time": [f"{one.time_share:.1%}" for one in layers],
            "faults": [f"{one.faults:,}" for one in layers],
            "failures": [show(one.failure) for one in layers],
            "false negatives": [show(one.false_negatives) for one in layers],
            "false positives": [show(one.false_positives) for one in layers],
            "failures that alarm": [show(one.caught) for one in layers],
            "failures flagged": [show(one.flagged) for one in layers],
        }
    )
    resumed = f", {c.resumed:,} of them from an earlier run" if c.resumed else ""
    say(f"{c.faults:,} faults{resumed}; {c.seconds:.0f} s. Brackets hold {100 * c.confidence:g}% intervals.")


@common.reads_images
def inject(
    model: Model,
    data: Annotated[Path, Option(help="Each fault is tried on all of these images.", show_default=False)],
    out: Annotated[Path, Option("-o", "--out", help="The campaign's folder.", show_default=False)],
    margin: Annotated[
        str | None, Option(metavar="RATE", help="Of each layer's rate. [default: 0.01]")
    ] = None,
    confidence: Annotated[str, Option(metavar="RATE")] = "0.95",
    sampling: Annotated[str | None, Option(metavar="stratified|paper", help="[default: stratified]")] = None,
    faults: Annotated[int | None, Option(help="Exactly this many a layer, in place of --margin.")] = None,
    site: Annotated[str, Option(metavar="weights|activations|results")] = "weights",
    bits: Annotated[
        str | None,
        Option(metavar="exponent|sign|mantissa|all|30,31", help="[default: exponent; all of an integer]"),
    ] = None,
    kind: Annotated[str, Option(metavar="flip|stuck-at-0|stuck-at-1")] = "flip",
    biases: Annotated[bool, Option("--biases", help="Count biases among the weights.")] = False,
    layers: Annotated[str | None, Option(metavar="NAME,NAME", help="[default: all]")] = None,
    samples: Annotated[int | None, Option(help="Use only this many images, drawn at random.")] = None,
    min_score: MinScore = 0.5,
    overlap: Overlap = 0.45,
    score_tolerance: Annotated[float, Option(help="A box matches if its score moves by less,")] = 0.15,
    size_tolerance: Annotated[float, Option(help="its width and height by fewer pixels,")] = 25,
    centre_tolerance: Annotated[float, Option(help="and its centre by fewer pixels.")] = 50,
    pixel_tolerance: Annotated[float, Option(help="The share of a mask that may change.")] = 0.01,
    value_tolerance: Annotated[float, Option(help="How far any other output may move, relatively.")] = 0.01,
    criterion: Annotated[str | None, Option(metavar="FILE.py:NAME", help="Your own test of failure.")] = None,
    workers: Annotated[int | None, Option(help="Start a local Dask cluster. [default: this process]")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Join a Dask cluster.")] = None,
    report: Report = None,
    seed: Seed = 0,
    json: Json = False,
    **options: Any,
) -> None:
    """Find the layers where a flipped bit matters. The same command resumes a campaign."""
    from nnarmor.api.inject import inject

    common.refuse_overwriting([out, report], [model, data])
    with common.shown_warnings() as seen:
        result = inject(
            model,
            data,
            out,
            margin=number(margin, "--margin"),
            confidence=common.parse_number(confidence, "--confidence"),
            sampling=sampling,
            faults=faults,
            site=site,
            bits=bits,
            kind=kind,
            biases=biases,
            layers=layers.split(",") if layers else None,
            samples=samples,
            min_score=min_score,
            overlap=overlap,
            score_tolerance=score_tolerance,
            size_tolerance=size_tolerance,
            centre_tolerance=centre_tolerance,
            pixel_tolerance=pixel_tolerance,
            value_tolerance=value_tolerance,
            criterion=criterion,
            workers=workers,
            scheduler=scheduler,
            report=report,
            seed=seed,
            **options,
        )
    if json:
        common.print_json(result.to_dict(), seen)
    else:
        print_campaign(result)
        common.wrote(out, report)
