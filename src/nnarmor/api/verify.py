"""`nnarmor verify`."""

import time
from typing import TYPE_CHECKING, Unpack

from nnarmor.base.errors import InputError
from nnarmor.base.files import PathLike, check_writable, write_text
from nnarmor.evaluation.proofs import Verdict, Verification
from nnarmor.formats.models import ModelLike, load_model, model_name
from nnarmor.formats.preprocessing import ReadOptions
from nnarmor.formats.sources import Data
from nnarmor.formats.vnnlib import result_text
from nnarmor.runtime.diagnose import check_preprocessing
from nnarmor.runtime.subject import open_subject
from nnarmor.sanitizers.insert import strip

if TYPE_CHECKING:
    from nnarmor.certify import Domain, Property

VNNLIB_SECONDS = 300.0


def verify(
    model: ModelLike,
    data: Data | None = None,
    property: "str | Property | None" = None,
    *,
    vnnlib: PathLike | None = None,
    domain: "str | type[Domain] | None" = None,
    clip: bool = True,
    samples: int | None = None,
    timeout: float | None = None,
    result: PathLike | None = None,
    report: PathLike | None = None,
    seed: int = 0,
    **options: Unpack[ReadOptions],
) -> Verification | Verdict:
    """Prove or refute a `property` around each image of `data`, or the property in a `vnnlib` file.

    `docs/certify.md` describes each option, and says what a proof promises.
    """
    from nnarmor.certify.domains import find_domain
    from nnarmor.certify.properties import on_pixels
    from nnarmor.certify.verification.common import is_late, time_limit
    from nnarmor.certify.verification.problems import Problem
    from nnarmor.evaluation.robustness import verify_images

    start, chosen = time.monotonic(), None if domain in (None, "auto") else find_domain(domain or "")
    if (vnnlib is None) == (data is None) or (data is None) != (property is None):
        raise InputError("Give either --data and --property, or --vnnlib.")
    if (result is not None and vnnlib is None) or (report is not None and data is None):
        raise InputError(
            "--result goes with --vnnlib, and --report with --data: drop the one that does not fit."
        )
    if samples is not None and samples < 1:
        raise InputError(f"--samples is {samples}: give at least 1.")
    for path in filter(None, (result, report)):
        check_writable(path)

    if vnnlib is not None:
        with time_limit(VNNLIB_SECONDS if timeout is None else timeout, start):
            loaded = load_model(model)
            strip(loaded)
            found = Problem(loaded, vnnlib, chosen, seed).decide()
            late = found.verdict == "unknown" and is_late()
        if result is not None:
            write_text(result, result_text(found.verdict, late, found.x, found.y))
        return Verdict(
            found.verdict, found.method, late, found.boxes, time.monotonic() - start, found.x, found.y
        )

    assert data is not None and property is not None
    wanted = on_pixels(property, clip)
    with time_limit(timeout, start):
        subject = open_subject(model, data, **options)
        images = subject.images(data)
        check_preprocessing(subject, images)
        verification = verify_images(
            subject, images, wanted, chosen, samples, report is not None, model_name(model), seed
        )
    if report is not None:
        from nnarmor.report.sections import write_report

        write_report(report, verification.model, verification=verification)
    return verification
