"""`nnarmor diagnostics`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nnarmor.base.files import check_writable
from nnarmor.cli import common
from nnarmor.cli.common import Device, Json, Report, Seed, say


@common.reads_images
def diagnostics(
    model: Annotated[Path | None, Argument(metavar="[MODEL]", help="Or give --shape.")] = None,
    data: Annotated[Path | None, Option(help="One of these images gives the layers' activations.")] = None,
    shape: Annotated[str | None, Option(metavar="M,N,K", help="One product of random matrices.")] = None,
    operands: Annotated[str, Option(metavar="real|zeros", help="Zeros reproduce the paper.")] = "real",
    only: Annotated[str | None, Option(metavar="NAME,NAME", help="These diagnostics. [default: all]")] = None,
    layers: Annotated[str | None, Option(metavar="NAME,NAME", help="[default: all]")] = None,
    faults: Annotated[int, Option(help="For each site that is too large to try whole.")] = 300,
    device: Device = "cpu",
    optimise: Annotated[bool, Option(help="Without it, time the kernel as built with -O0.")] = True,
    out: Annotated[Path | None, Option("-o", "--out", help="Save the results for protect.")] = None,
    report: Report = None,
    seed: Seed = 0,
    json: Json = False,
    **options: Any,
) -> None:
    """Measure what each diagnostic costs and catches, layer by layer."""
    from nnarmor.api.diagnostics import diagnostics

    if out:
        check_writable(out)
    common.refuse_overwriting([out, report], [model, data])
    sides: Any = shape and common.parse_numbers(shape.replace("x", ","), "--shape")
    with common.shown_warnings() as seen:
        result = diagnostics(
            model,
            data,
            shape=sides,
            operands=operands,
            only=only.split(",") if only else None,
            layers=layers.split(",") if layers else None,
            faults=faults,
            device=device,
            optimise=optimise,
            report=report,
            seed=seed,
            **options,
        )
    if out:
        result.save(out)
    if json:
        common.print_json(result.to_dict(), seen)
        return
    sites = ("weights", "activations", "results")
    for layer in result.layers:
        say(f"{layer.name}: M {layer.m}, N {layer.n}, K {layer.k}; {1000 * layer.seconds:.3g} ms")
        rows = [
            [
                name,
                f"{one.overhead:.2f}",
                *(f"{getattr(one, s):.1%} ({one.lower_bounds[s]:.1%})" for s in sites),
            ]
            for name, one in layer.diagnostics.items()
        ]
        common.table([["diagnostic", "time", *sites], *rows])
        say()
    say(f"Timed on {result.timed_on}, injected on {result.injected_on}. Brackets hold 95% lower bounds.")
    common.wrote(out, report)
