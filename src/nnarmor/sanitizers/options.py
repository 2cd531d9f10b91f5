"""What the user asked `harden` for, checked once."""

from dataclasses import dataclass

from nnarmor.base.errors import InputError, choice

KINDS = ("default", "forward", "backward", "hybrid")
NORMS = ("1", "2", "inf")
PAPER_TOLERANCE, PAPER_BAND = 0.3, (1.0, 99.5)


@dataclass(frozen=True)
class Options:
    """Either `false_alarm` is set, or the paper's rules are: `tolerance`, `band` or both."""

    sanitizer: str
    false_alarm: float | None
    tolerance: float | None
    band: tuple[float, float] | None
    norm: str
    layers: int | None  # None: all
    prune: float
    thorough: bool
    int8: bool

    @property
    def forward(self) -> bool:
        return self.sanitizer in ("forward", "hybrid")

    @property
    def backward(self) -> bool:
        return self.sanitizer in ("backward", "hybrid")


def _depth(layers: int | str) -> int | None:
    if layers == "all":
        return None
    if not str(layers).isdecimal() or int(layers) < 1:
        raise InputError(f"--layers cannot be {layers!r}: give a whole number from 1, or all.")
    return int(layers)


def check_options(
    sanitizer: str | None,
    false_alarm: float | None,
    tolerance: float | None,
    band: tuple[float, ...] | None,
    norm: float | str,
    layers: int | str,
    prune: float,
    thorough: bool,
    int8: bool,
) -> Options:
    implied = KINDS[(tolerance is not None) + 2 * (band is not None)]
    sanitizer = sanitizer or implied
    choice("--sanitizer", sanitizer, KINDS)
    norm = norm.lower() if isinstance(norm, str) else f"{norm:g}"
    choice("--norm", norm, NORMS)
    if implied == "default":
        false_alarm = 0.01 if false_alarm is None else false_alarm
        if not 0 < false_alarm < 1:
            raise InputError(
                f"--false-alarm is {false_alarm:g}: give a rate between 0 and 1, like 0.02 for 2%."
            )
    elif false_alarm is not None or thorough:
        raise InputError(
            "--tolerance and --band set the thresholds by the paper's rules, which leave no budget for "
            "--false-alarm or --thorough: drop one or the other."
        )
    elif sanitizer not in (implied, "hybrid"):
        raise InputError(
            "--tolerance belongs to the forward check and --band to the backward one: "
            f"use --sanitizer {implied}."
        )
    elif sanitizer == "hybrid":
        tolerance, band = PAPER_TOLERANCE if tolerance is None else tolerance, band or PAPER_BAND
    if tolerance is not None and not 0 <= tolerance <= 1:
        raise InputError(f"--tolerance is {tolerance:g}: give a number from 0 to 1, like 0.3.")
    if band is not None and not (len(band) == 2 and 0 <= band[0] < band[1] <= 100):
        raise InputError(f"--band is {band}: give two rising percentiles from 0 to 100, like 1,99.5.")
    if not 0 <= prune < 1:
        raise InputError(f"--prune is {prune:g}: give the share of layers to drop, from 0 to under 1.")
    pair = None if band is None else (band[0], band[1])
    return Options(sanitizer, false_alarm, tolerance, pair, norm, _depth(layers), prune, thorough, int8)
