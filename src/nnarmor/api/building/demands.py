"""Each demand beside what was measured. A rate is judged on the cautious end of its 95% interval."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from nnarmor.api.building.project import Project
from nnarmor.base.ranges import RANGES

Results = Mapping[str, dict[str, Any]]

TIME, FALSE_FAULTS = "time over the plain model", "false faults"


@dataclass(frozen=True)
class Finding:
    """`wanted` is None for a figure that nothing was demanded of. `judged` is compared with it."""

    name: str
    kind: str  # "at least" or "at most"
    wanted: float | None
    value: float | None
    judged: float | None
    met: bool
    note: str = ""

    def show(self, number: float | None) -> str:
        if number is None:
            return "–"
        return {TIME: "{:.3f}×", FALSE_FAULTS: "{:,}"}.get(self.name, "{:.2%}").format(number)


def _finding(
    name: str, kind: str, wanted: float | None, value: float | None, judged: float | None, note: str = ""
) -> Finding:
    holds = wanted is None or (
        judged is not None and (judged >= wanted if kind == "at least" else judged <= wanted)
    )
    return Finding(name, kind, wanted, value, judged, holds, note)


def _rate(
    name: str, kind: str, wanted: float | None, found: dict[str, float] | None, missing: str
) -> Finding:
    if found is None:
        return _finding(name, kind, wanted, None, None, missing)
    return _finding(name, kind, wanted, found["value"], found["low" if kind == "at least" else "high"])


def _protection(found: dict[str, Any]) -> Finding:
    least = RANGES[found["demand"]["coverage"] or "none"] or None
    bounds = [layer["lower_bound"] for layer in found["layers"]]
    judged = found["lower_bound"] if found["pattern"] == "live" else min(bounds)
    value = found["coverage"] and found["coverage"]["value"]
    return Finding(
        "diagnostic coverage", "at least", least, value, judged, found["met"], " ".join(found["unmet"])
    )


def _all(project: Project, results: Results) -> Iterator[Finding]:
    wanted, shipped = project.demands, results["measure"]
    yield _rate(
        "accuracy", "at least", wanted.get("accuracy"), shipped["accuracy"], "The test images have no labels."
    )
    if evaluation := results.get("evaluate"):
        yield _rate("false alarms", "at most", wanted.get("false_alarm"), evaluation["clean"]["alarms"], "")
        for one in evaluation["sets"]:
            if (least := wanted.get("detected", {}).get(one["name"])) is not None or one["kind"] != "camera":
                yield _rate(
                    f"detected: {one['name']}", "at least", least, one["alarms"], "The attack never won."
                )
    if "verify" in results:
        error = results["verify"].get("intervals", {}).get("verified_error")
        certified = error and {"value": 1 - error["value"], "low": 1 - error["high"]}
        name = f"certified: {project.stages['verify']['property']}"
        why = "A quantised model cannot be proved."
        if error and results["verify"]["unlabelled"] and "certified_accuracy" in wanted:
            certified, why = None, "Some of the verified images have no label."
        yield _rate(name, "at least", wanted.get("certified_accuracy"), certified, why)
    if "protect" in results:
        yield _protection(results["protect"])
        yield _finding(FALSE_FAULTS, "at most", 0, shipped["false_faults"], shipped["false_faults"])
    ratio = shipped["cost"]["ratio"]["value"]
    if results.get("protect", {}).get("pattern") == "periodic":
        ratio *= max(1, results["protect"]["overhead"])
    yield _finding(TIME, "at most", wanted.get("time"), ratio, ratio)


def judge(project: Project, results: Results) -> list[Finding]:
    return [
        one
        for one in _all(project, results)
        if one.wanted is not None or one.value is not None or not one.met
    ]
