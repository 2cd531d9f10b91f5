"""`nnarmor diagnostics`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Unpack

from nnarmor.base import limits
from nnarmor.base.errors import InputError, choice
from nnarmor.base.files import PathLike, check_writable, write_text
from nnarmor.base.result import Result
from nnarmor.faults.sites import choose_layers
from nnarmor.formats.models import ModelLike, model_name
from nnarmor.formats.preprocessing import ReadOptions
from nnarmor.formats.sources import Data
from nnarmor.kernels.catalogue import DIAGNOSTICS
from nnarmor.kernels.cuda import DEVICES
from nnarmor.protection.survey import LayerSurvey, Survey, layer_operands, random_operands, survey
from nnarmor.runtime.subject import open_subject


@dataclass(frozen=True)
class Diagnostics(Result):
    layers: list[LayerSurvey]
    model: str | None
    operands: str  # real, random or zeros
    timed_on: str
    injected_on: str
    faults: int
    seconds: float
    seed: int
    _survey: Survey = field(repr=False)

    def save(self, path: PathLike) -> None:
        """For `protect --diagnostics`."""
        write_text(path, self._survey.dumps())


def diagnostics(
    model: ModelLike | None = None,
    data: Data | None = None,
    *,
    shape: Sequence[int] | None = None,
    operands: str = "real",
    only: Sequence[str] | None = None,
    layers: Sequence[str] | None = None,
    faults: int = 300,
    device: str = "cpu",
    optimise: bool = True,
    report: PathLike | None = None,
    seed: int = 0,
    **options: Unpack[ReadOptions],
) -> Diagnostics:
    """The cost and coverage of each diagnostic, on a model's layers or on one product of `shape` (M, N, K).

    `docs/faults.md` describes each option.
    """
    start = time.monotonic()
    names = list(dict.fromkeys([only] if isinstance(only, str) else only or DIAGNOSTICS))
    choice("--operands", operands, ("real", "zeros"))
    choice("--device", device, DEVICES)
    for name in names:
        choice("--only", name, DIAGNOSTICS)
    if (model is None) == (shape is None) or (model is not None and data is None and operands == "real"):
        raise InputError("Give either a model and --data, or --shape M,N,K.")
    if faults < 1 or (device == "shim" and not optimise):
        raise InputError("Give --faults from 1, and --no-optimise only for the cpu or cuda device.")
    if report is not None:
        check_writable(report)
    if shape is not None:
        if len(shape) != 3 or any(side < 1 or side % 1 for side in shape):
            raise InputError(
                f"--shape is {tuple(shape)}: give three whole numbers from 1, like 169,512,2304."
            )
        m, n, k = map(int, shape)
        if 4 * max(m * n, m * k, n * k) > limits.HELD_BYTES:
            raise InputError(
                f"--shape makes a matrix of over {limits.HELD_BYTES:,} bytes: give a smaller one."
            )
        given, count, identity = iter([random_operands(m, n, k, seed)]), 1, None
    else:
        subject = open_subject(model, data, **options)
        chosen = choose_layers(subject, [layers] if isinstance(layers, str) else layers)
        feed = (
            subject.noise(subject.batch or 1)
            if data is None
            else subject.images(data, False).held(1, seed).feed
        )
        given, count, identity = layer_operands(subject, chosen, feed), len(chosen), subject.identity
    found = survey(given, count, names, identity, operands == "zeros", device, optimise, faults, seed)
    title, seconds = model_name(model) if shape is None else None, time.monotonic() - start
    result = Diagnostics(
        found.layers, title, found.operands, found.timed_on, found.injected_on, faults, seconds, seed, found
    )
    if report is not None:
        from nnarmor.report.sections import write_report

        write_report(report, title or found.layers[0].name, diagnostics=result)
    return result
