"""Attacks as users name them: `pgd:8/255`, `minimal`, `broken`."""

from collections.abc import Callable

from nnarmor.attacks.attack import Attack
from nnarmor.attacks.broken import Broken
from nnarmor.attacks.minimal import Minimal
from nnarmor.attacks.pgd import Pgd
from nnarmor.base.errors import InputError, choice
from nnarmor.base.text import parse_number, parse_radius

_WITH_RADIUS: dict[str, Callable[[float], Attack]] = {"pgd": Pgd, "minimal": Minimal}


def parse_attack(spec: str) -> Attack:
    name, _, argument = spec.partition(":")
    name = name.strip().lower()
    choice("--attack", name, [*_WITH_RADIUS, "broken"])
    if name != "broken":
        return _WITH_RADIUS[name](parse_radius(argument or "8/255", f"--attack {name}"))
    keep = parse_number(argument or "0.4", "The share that --attack broken keeps")
    if not 0 <= keep < 1:
        raise InputError(f"--attack broken cannot keep a share of {keep:g}: give one from 0 to under 1.")
    return Broken(keep)
