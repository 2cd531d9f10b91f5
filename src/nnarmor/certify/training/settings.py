"""What a training run does, with every default filled in, and its schedules."""

import math
from dataclasses import dataclass

from nnarmor.base.errors import InputError, choice

METHODS = ("mtl-ibp", "paper", "plain")
AUGMENTS = ("shift", "mirror")

_IMAGES_SEEN = 3_000_000  # by default; small sets stop at `_MOST_EPOCHS`
_IMAGES_ATTACKED = 2_000_000  # the same where each step also runs an attack, and so takes longer
_MOST_EPOCHS = 200
_WARM, _RAMP = 0.01, 0.35  # shares of the run: with no radius, and until the radius is whole


@dataclass(frozen=True)
class Settings:
    property: str
    train_radius: float
    domain: str
    method: str
    robust_weight: float
    weight_decay: float
    learning_rate: float
    batch_size: int
    epochs: int
    augment: tuple[str, ...]
    from_scratch: bool
    seed: int

    def ramp(self, done: float) -> float:
        """The share of the radius, when this share of the run is done. It starts and ends gently."""
        t = min(max((done - _WARM) / (_RAMP - _WARM), 0), 1)
        return t * t * (3 - 2 * t)

    def rate(self, done: float) -> float:
        cooling = max(done - _RAMP, 0) / (1 - _RAMP)
        return (
            self.learning_rate
            * min(1, done / _WARM + 0.02)
            * (0.01 + 0.495 * (1 + math.cos(math.pi * cooling)))
        )


def choose_settings(
    property: str,
    epsilon: float,
    images: int,
    domain: str,
    method: str,
    train_radius: float | None,
    robust_weight: float | None,
    weight_decay: float | None,
    learning_rate: float | None,
    batch_size: int | None,
    epochs: int | None,
    augment: tuple[str, ...],
    from_scratch: bool,
    seed: int,
) -> Settings:
    choice("--method", method, METHODS)
    for name in augment:
        choice("--augment", name, ("none", *AUGMENTS))
    paper = method != "mtl-ibp"
    if robust_weight is None:  # at small radii the bounds are far too gloomy to be the whole loss
        robust_weight = 0.1 if paper else min(1, (epsilon / 0.1) ** 0.75)
    if train_radius is None:
        train_radius = epsilon if paper else epsilon + min(0.05, 5 * epsilon**2)
    seen = _IMAGES_ATTACKED if not paper and robust_weight < 1 else _IMAGES_SEEN
    settings = Settings(
        property=property,
        train_radius=train_radius,
        domain=domain,
        method=method,
        robust_weight=0 if method == "plain" else robust_weight,
        weight_decay=weight_decay or 0.0,
        learning_rate=(1e-3 if paper else 2e-3) if learning_rate is None else learning_rate,
        batch_size=min(images, 256 if images > 30_000 else 128 if images > 4000 else 32)
        if batch_size is None
        else batch_size,
        epochs=min(_MOST_EPOCHS, math.ceil(seen / images)) if epochs is None else epochs,
        augment=tuple(name for name in AUGMENTS if name in augment),
        from_scratch=from_scratch,
        seed=seed,
    )
    for name in ("epochs", "batch_size", "learning_rate"):
        if not 0 < getattr(settings, name) < math.inf:
            raise InputError(
                f"--{name.replace('_', '-')} is {getattr(settings, name)}: give a number above zero."
            )
    for name in ("train_radius", "robust_weight", "weight_decay"):
        top = 1 if name == "robust_weight" and not paper else 1e6
        if not 0 <= getattr(settings, name) <= top:
            raise InputError(
                f"--{name.replace('_', '-')} is {getattr(settings, name)}: give one from 0 to {top:g}."
            )
    return settings
