"""A project file: the model, the data, the stages with their options, and the demands."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnarmor.base.errors import InputError, choice, nearest
from nnarmor.base.files import PathLike, existing
from nnarmor.base.text import parse_number
from nnarmor.formats.toml import read_toml

VERSION = 1
STAGES = ("convert", "train", "quantise", "harden", "inject", "protect", "compile", "verify", "evaluate")
RATES = ("accuracy", "false_alarm", "certified_accuracy")
_TOP = ("version", "model", "out", "seed", "data", "preprocessing", "demands", *STAGES)
_PATHS = ("classes", "weights", "calibration")


@dataclass(frozen=True)
class Dataset:
    path: Path
    rows: tuple[int, int] | None = None

    def overlaps(self, other: "Dataset") -> bool:
        (a, b), (c, d) = (one.rows or (0, 2**62) for one in (self, other))
        nested = self.path.is_relative_to(other.path) or other.path.is_relative_to(self.path)
        return a < d and c < b if self.path == other.path else nested


@dataclass(frozen=True)
class Project:
    path: Path
    model: Path
    out: Path
    seed: int
    data: dict[str, Dataset]
    preprocessing: dict[str, Any]
    stages: dict[str, dict[str, Any]]
    demands: dict[str, Any]


def known_keys(table: Any, allowed: Any, where: str) -> dict[str, Any]:
    """Keys may be spelt as flags are, or in capitals."""
    if not isinstance(table, dict):
        raise InputError(
            f"{where} is {table!r}, and must be a table: write it as a [heading] with keys below."
        )
    found = {
        key.lower().replace("-", "_").replace("quantize", "quantise"): value for key, value in table.items()
    }
    for key in (key for key in found if key not in allowed):
        raise InputError(
            f"{where} has no key {key!r}{nearest(key, allowed)}: correct it, or move it to its table."
        )
    if len(found) < len(table):
        raise InputError(f"{where} spells one key in two ways: keep one.")
    return found


def _path(value: Any, folder: Path, where: str) -> Path:
    if not isinstance(value, str) or not value.isprintable() or not value:
        raise InputError(f"{where} is {value!r}: give a path in quotes, with / between its parts.")
    return (
        folder / Path(value if (folder / value).exists() else value.replace("\\", "/")).expanduser()
    ).resolve()


def _dataset(value: Any, folder: Path, where: str) -> Dataset:
    table = known_keys(value, ("path", "rows"), where) if isinstance(value, dict) else {"path": value}
    rows = table.get("rows")
    if rows is not None and not (
        isinstance(rows, list) and list(map(type, rows)) == [int, int] and 0 <= rows[0] < rows[1]
    ):
        raise InputError(f"{where} has rows = {rows!r}: give the first and the end, like [0, 2000].")
    return Dataset(
        existing(_path(table.get("path"), folder, where), "image source"),
        (rows[0], rows[1]) if rows else None,
    )


def _number(value: Any, where: str, top: float) -> float:
    found = parse_number(str(value), where)
    if not 0 <= found <= top:
        raise InputError(f"{where} is {found:g}: give a number from 0 to {top:g}, like 0.9 for 90%.")
    return found


def _demands(table: Any, where: str) -> dict[str, Any]:
    found = known_keys(table, (*RATES, "detected", "coverage", "time"), where)
    for key in found.keys() & {*RATES, "time"}:
        found[key] = _number(found[key], f"{where} {key}", 1000 if key == "time" else 1)
    if "coverage" in found:
        choice(f"{where} coverage", found["coverage"], ("low", "medium", "high"))
    if not isinstance(detected := found.get("detected", {}), dict):
        raise InputError(f"{where} detected is {detected!r}: give a rate for each set, like {{ fog = 0.9 }}.")
    detected.update({name: _number(rate, f"{where} detected {name}", 1) for name, rate in detected.items()})
    return found


def _implied(stages: dict[str, dict[str, Any]], demands: dict[str, Any], name: str) -> None:
    """Fill in the stages and the options that follow from the demands."""
    if demands.keys() & {"false_alarm", "detected"} or "evaluate" in stages:
        stages.setdefault("evaluate", {})
        harden = stages.setdefault("harden", {})
        if "false_alarm" in demands and not harden.keys() & {"false_alarm", "tolerance", "band"}:
            harden["false_alarm"] = demands["false_alarm"] / 2
    if "certified_accuracy" in demands:
        stages.setdefault("verify", {})
    if "coverage" in demands:
        protect = stages.setdefault("protect", {})
        if "sil" in protect or protect.setdefault("coverage", demands["coverage"]) != demands["coverage"]:
            raise InputError(f"{name} asks for coverage under both [demands] and [protect]: keep one.")
    for stage, other in (("verify", "train"), ("train", "verify")):
        if stage in stages and not stages[stage].setdefault(
            "property", stages.get(other, {}).get("property")
        ):
            raise InputError(
                f'{name} needs a property to {stage}: write property = "linf:0.1" under [{stage}].'
            )
    if "protect" in stages:
        if stages["protect"].setdefault("target", "native" if "compile" in stages else "onnx") == "native":
            stages.setdefault("compile", {})
        elif "compile" in stages:
            raise InputError(
                f"{name} protects the ONNX file and ships a native one: drop [compile], or the target."
            )


def read_project(source: PathLike) -> Project:
    path = existing(source, "project file").resolve()
    name, folder = path.name, path.parent
    top = known_keys(read_toml(path), _TOP, name)
    if top.get("version", VERSION) != VERSION:
        raise InputError(
            f"{name} has format version {top['version']!r}, and this nnarmor reads {VERSION}: "
            "upgrade nnarmor."
        )
    if "model" not in top:
        raise InputError(f'{name} names no model: begin it with model = "model.onnx", or run nnarmor init.')
    if type(seed := top.get("seed", 0)) is not int or seed < 0:
        raise InputError(f"{name} has seed = {seed!r}: give a whole number from 0.")

    def options(key: str) -> dict[str, Any]:
        table = top.get(key, {})
        names = [own.lower().replace("-", "_") for own in table] if isinstance(table, dict) else ()
        found = known_keys(table, names, f"{name}, [{key}]")  # the stage's function knows its keys
        found |= {
            k: _path(v, folder, f"{name}, {k}")
            for k, v in found.items()
            if k in _PATHS and not isinstance(v, list)
        }
        if isinstance(sets := found.get("anomalies"), dict):
            found["anomalies"] = {
                title: _path(value, folder, f"{name}, {title}") for title, value in sets.items()
            }
        if isinstance(criterion := found.get("criterion"), str) and ".py:" in criterion:
            found["criterion"] = str(folder / criterion)
        return found

    given = known_keys(top.get("data", {}), ("train", "validation", "test"), f"{name}, [data]")
    data = {part: _dataset(value, folder, f"{name}, {part}") for part, value in given.items()}
    demands = _demands(top.get("demands", {}), f"{name}, [demands]")
    stages = {stage: options(stage) for stage in STAGES if stage in top or stage == "convert"}
    _implied(stages, demands, name)
    for part, users in {"train": ("train", "quantise", "harden"), "test": STAGES}.items():
        if part not in data and stages.keys() & users:
            raise InputError(f'{name} needs {part} images: write {part} = "images/" under [data].')
    model = existing(_path(top["model"], folder, f"{name}, model"), "model")
    out = _path(top.get("out", "build"), folder, f"{name}, out")
    ordered = {s: stages[s] for s in STAGES if s in stages}
    return Project(path, model, out, seed, data, options("preprocessing"), ordered, demands)
