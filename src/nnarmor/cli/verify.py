"""`nnarmor verify`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from nnarmor.base.errors import InputError, choice
from nnarmor.base.files import check_writable
from nnarmor.cli import common
from nnarmor.cli.common import Clip, Json, Model, Seed, number, say, show

if TYPE_CHECKING:
    from nnarmor.evaluation.proofs import Verification

PROPERTIES = "linf:0.1, brightness:0.2, channel:0.1 or fourier:0.02,3."


def print_verification(v: "Verification") -> None:
    rows = [("property", f"{v.property}, on {len(v.verdicts):,} images")]
    rows += [(name.replace("_", " "), show(found, ".2%")) for name, found in v.intervals.items()]
    for verdict in ("holds", "violated", "unknown"):
        methods = Counter(m for m, one in zip(v.methods, v.verdicts, strict=True) if one == verdict)
        detail = ", ".join(f"{method} {count:,}" for method, count in methods.most_common() if method)
        late = "the time ran out" if verdict == "unknown" and v.timed_out else ""
        rows.append((verdict, f"{methods.total():,}" + (f" ({detail or late})" if detail or late else "")))
    common.table(rows)


@common.reads_images
def verify(
    model: Model,
    data: Annotated[Path | None, Option(help="The images to prove robust, with their labels.")] = None,
    property: Annotated[str | None, Option(metavar="SPEC", help=PROPERTIES)] = None,
    vnnlib: Annotated[Path | None, Option(help="A VNN-LIB property, in place of --data.")] = None,
    domain: Annotated[
        str | None,
        Option(metavar="box|hybrid|zonotope|linear", help="Use only this one. [default: cheap to tight]"),
    ] = None,
    clip: Clip = True,
    samples: Annotated[int | None, Option(help="Verify only this many images, drawn at random.")] = None,
    timeout: Annotated[
        str | None, Option(metavar="SECONDS", help="Then stop searching. [default: none; 300 for --vnnlib]")
    ] = None,
    require: Annotated[
        str | None, Option(metavar="holds|violated", help="Exit with 1 unless every verdict is this one.")
    ] = None,
    min_certified: Annotated[
        str | None, Option(metavar="RATE", help="Exit with 1 if a smaller share of the images holds.")
    ] = None,
    out: Annotated[Path | None, Option("-o", "--out", help="Write the counterexamples as an .npz.")] = None,
    result: Annotated[Path | None, Option(help="Write the competition's result file.")] = None,
    report: Annotated[Path | None, Option(help="Write an HTML report.")] = None,
    seed: Seed = 0,
    json: Json = False,
    **options: Any,
) -> None:
    """Prove a model robust, or find counterexamples."""
    from nnarmor.api.verify import verify
    from nnarmor.evaluation.proofs import Verification

    choice("--require", require or "holds", ("holds", "violated"))
    least = number(min_certified, "--min-certified") or 0.0
    if not 0 <= least <= 1:
        raise InputError(f"--min-certified is {least:g}: give a rate from 0 to 1, like 0.9 for 90%.")
    if out:
        check_writable(out)
    common.refuse_overwriting([out, result, report], [model, data, vnnlib])
    with common.shown_warnings() as seen:
        found = verify(
            model,
            data,
            property,
            vnnlib=vnnlib,
            domain=domain,
            clip=clip,
            samples=samples,
            timeout=number(timeout, "--timeout"),
            result=result,
            report=report,
            seed=seed,
            **options,
        )
    if out:
        found.save(out)
    if json:
        common.print_json(found.to_dict(), seen)
    else:
        if isinstance(found, Verification):
            print_verification(found)
        else:
            how = found.method or ("the time ran out" if found.timed_out else "the bounds are too loose")
            say(f"{found.verdict} ({how}; {found.seconds:.1f} s)")
        for path in filter(None, (out, result, report)):
            say(f"wrote {path}")
    verdicts = found.verdicts if isinstance(found, Verification) else [found.verdict]
    if (require and set(verdicts) != {require}) or verdicts.count("holds") / len(verdicts) < least:
        raise typer.Exit(1)
