"""Checking a project's options against the functions that will take them, before any long work."""

import inspect
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

import nnarmor
from nnarmor.api.building.project import Project, known_keys
from nnarmor.attacks.camera import FAULTS, SEVERITIES
from nnarmor.attacks.specs import parse_attack
from nnarmor.base.errors import InputError, nearest
from nnarmor.base.files import existing
from nnarmor.formats.preprocessing import ReadOptions
from nnarmor.protection.demand import check_demand

# What the build itself passes to the stages.
_TAKEN = {
    "model",
    "data",
    "out",
    "validation",
    "seed",
    "report",
    "options",
    "checkpoint",
    "plan",
    "fmeda",
    "vnnlib",
}
_TAKEN |= {"result", "campaign", "diagnostics", "profile", "save_profile", "int8", "shape"}
_ELSEWHERE = {"protect": {"prefix", "cc", "device"}}


def _typed(table: dict[str, Any], hints: dict[str, Any], where: str) -> dict[str, Any]:
    found = known_keys(table, hints, where)
    for key, value in found.items():
        try:
            found[key] = TypeAdapter(
                hints[key], config=ConfigDict(arbitrary_types_allowed=True)
            ).validate_python(value)
        except ValidationError as error:
            raise InputError(f"{where} has {key} = {value!r}: {error.errors()[0]['msg'].lower()}.") from error
    return found


def check_options(project: Project) -> dict[str, dict[str, Any]]:
    """Each stage's options in their proper types; those of `convert` are the preprocessing."""
    name, found = project.path.name, {}
    for stage, table in project.stages.items():
        hints = {}
        if stage not in ("convert", "quantise"):
            function = getattr(nnarmor, stage)
            hints = get_type_hints(function, localns={"Property": str, "Domain": type(None)})
            hints = {
                key: hints[key]
                for key in inspect.signature(function).parameters.keys()
                - _TAKEN
                - _ELSEWHERE.get(stage, set())
            }
        found[stage] = _typed(table, hints, f"{name}, [{stage}]")
    found["convert"] = _typed(project.preprocessing, get_type_hints(ReadOptions), f"{name}, [preprocessing]")
    if (p := found.get("protect")) is not None:
        rest = p.get("budget"), p.get("pattern", "live"), p["target"], "cpu", p.get("safety_time")
        check_demand(p.get("coverage"), p.get("sil"), p.get("hft"), *rest)
        if "quantise" in found and p["target"] == "onnx":
            raise InputError(
                f"{name} cannot protect a quantised model in ONNX: add [compile], or drop [quantise]."
            )
    evaluate = found.get("evaluate", {})
    attacks, anomalies = evaluate.get("attack", []), evaluate.get("anomalies") or {}
    sets = [*([attacks] if isinstance(attacks, str) else attacks)]
    for spec in sets:
        parse_attack(spec)
    for path in anomalies.values():
        existing(path, "image source")
    sets += [
        *anomalies,
        *(f"{fault}:{level}" for fault in FAULTS for level in SEVERITIES if evaluate.get("camera")),
    ]
    for wanted in project.demands.get("detected", {}).keys() - set(sets):
        raise InputError(
            f"{name} demands detection of {wanted!r}{nearest(wanted, sets)}: list it under [evaluate]."
        )
    return found
