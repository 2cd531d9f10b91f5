"""`nnarmor build`."""

import json
import time
import warnings
from dataclasses import dataclass
from typing import Any

import nnarmor
from nnarmor.api.building.demands import Finding, judge
from nnarmor.api.building.layout import FMEDA, NATIVE, Step, lay_out, named_paths
from nnarmor.api.building.project import Project, read_project
from nnarmor.api.building.stamps import Hashes, Stamp, current_stamp, digest, machine
from nnarmor.base.errors import InputError, NnarmorWarning, warn
from nnarmor.base.files import PathLike, check_writable, write_text
from nnarmor.base.progress import announce
from nnarmor.base.result import Result
from nnarmor.report.page import write_page

REPORT_VERSION = 1
_OWNED, _UNFINISHED = ".nnarmor-files", "UNFINISHED"


@dataclass(frozen=True)
class Built(Result):
    """`stages` holds each stage's JSON, and `ran` names those that were not up to date."""

    met: bool
    demands: list[Finding]
    artefact: str
    report: str
    fmeda: str | None
    ran: list[str]
    stages: dict[str, dict[str, Any]]
    limits: list[str]
    hashes: dict[str, str]
    machines: list[dict[str, str]]
    seed: int


def _key(project: Project, step: Step, hashes: Hashes) -> str:
    options = [project.preprocessing if step.name == "convert" else project.stages.get(step.name, {})]
    options += [project.stages.get("compile", {})] if NATIVE in (*step.reads, *step.writes) else []
    parts = {"convert": ("test",), "evaluate": ("test", "train")}.get(step.name, step.data)
    data = [(hashes(one.path, True), one.rows) for part in parts if (one := project.data.get(part))]
    files = [project.out / name for name in step.reads] or [project.model]
    named = [
        hashes(path, key in ("anomalies", "calibration"))
        for own in options
        for key in own
        for path in named_paths(own[key])
    ]
    return digest(
        [nnarmor.__version__, step, project.seed, options, data, named, [hashes(file) for file in files]]
    )


def _claim(project: Project, steps: list[Step]) -> list[str]:
    """The names in the folder that are the build's. Nothing of the user's may lie where it writes."""
    out = project.out
    names = ["report.html", "report.json", *(name for step in steps for name in step.writes)]
    check_writable(out / "report.html")
    for path in (project.model, *(one.path for one in project.data.values())):
        if out.is_relative_to(path) or any(path.is_relative_to(out / name) for name in names):
            raise InputError(f"The build would write into {path}, which it also reads: choose another out.")
    owned = (out / _OWNED).read_text().split() if (out / _OWNED).exists() else []
    if taken := [name for name in names if name not in owned and (out / name).exists()]:
        raise InputError(f"{out / taken[0]} is not from a build, and would be lost: choose another out.")
    return list(dict.fromkeys([*owned, *names]))


def _run(project: Project, stages: Any, step: Step, key: str, hashes: Hashes) -> Stamp:
    announce(f"{step.name}: running")
    start, marker = time.monotonic(), project.out / "stages" / f"{step.name}.started"
    resuming = marker.exists() and marker.read_text() == key
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", NnarmorWarning)
        if not resuming:
            stages.forget(step)
            write_text(marker, key)
        outcome = stages.run(step)
    said = list(dict.fromkeys(str(one.message) for one in seen if one.category is NnarmorWarning))
    files = {str(name): hashes(project.out / name) for name in (*step.writes, *outcome.also_read)}
    own = {"result": outcome.result, "section": outcome.section, "warnings": said}
    return Stamp(key=key, files=files, seconds=time.monotonic() - start, machine=machine(), **own)


def _limits(project: Project, stamps: dict[str, Stamp]) -> list[str]:
    stages, data = project.stages, project.data
    threats = {"harden": "strange inputs", "verify": "small perturbations", "protect": "hardware faults"}
    found = ["This report is evidence under stated models of each threat. It certifies nothing."]
    found += [
        f"Nothing is shown against {threat}." for stage, threat in threats.items() if stage not in stages
    ]
    found += [
        f"The test images overlap the {part} images, so the figures flatter the model."
        for part in data
        if part != "test" and data["test"].overlaps(data[part])
    ]
    if len(data) == 1 and "protect" in stages:
        found.append("The protection was chosen on the test images, since there are no others.")
    if "compile" in stages and "verify" in stages and stamps["verify"].result:
        found.append(
            "The proofs are of the float32 graph that was compiled. They allow for its rounding, "
            "and trust the C compiler."
        )
    if "inject" in stages and stages.keys() & {"protect", "compile"}:
        found.append(
            "The sensitivity of the layers was measured in ONNX Runtime, before protecting and compiling."
        )
    found.append("Times are of one thread on the machine below. Measure them again on the device.")
    return found + [
        f"{name.capitalize()}: {line}" for name, stamp in stamps.items() for line in stamp.warnings
    ]


def build(project: PathLike) -> Built:
    """Run the stages of a project file that are not up to date, and write the report. See `docs/build.md`."""
    p = read_project(project)
    (steps, shipped), stamps, ran, stages = lay_out(p), dict[str, Stamp](), [], None
    owned = _claim(p, steps)
    hashes, checked = Hashes(p.out / "stages" / "hashes.json"), p.out / "stages" / "checked"

    def checked_stages() -> Any:
        from nnarmor.api.building.stages import Stages  # slow to import

        return stages or Stages(p)

    if not checked.exists() or checked.read_text() != hashes(p.path):
        stages = checked_stages()
        write_text(checked, hashes(p.path))
    write_text(p.out / _OWNED, "\n".join(owned))
    for step in steps:
        key, path = _key(p, step, hashes), p.out / "stages" / f"{step.name}.json"
        if not (stamp := current_stamp(path, key, p.out, hashes)):
            write_text(
                p.out / _UNFINISHED, "A build is running, or has stopped. The report is of an earlier one.\n"
            )
            stamp = _run(p, stages := checked_stages(), step, key, hashes)
            write_text(path, stamp.dumps())
            ran.append(step.name)
        stamps[step.name] = stamp
        for line in stamp.warnings:
            warn(line)
    results = {name: stamp.result for name, stamp in stamps.items()}
    written = [n for step in steps for n in step.writes]
    if FMEDA in owned and FMEDA not in written:
        (p.out / FMEDA).unlink(missing_ok=True)  # it would speak of another artefact
    listed = {"project": hashes(p.path), f"model {p.model.name}": hashes(p.model)}
    listed |= {
        f"model {name.rpartition('/')[2]}": value
        for name, value in stamps["convert"].files.items()
        if name not in written
    }
    listed |= {
        f"{part} data {one.path.name} {list(one.rows or ()) or ''}".strip(): hashes(one.path, True)
        for part, one in p.data.items()
    }
    made = [
        *written,
        *(f"{NATIVE}/{name}" for name in ("libmodel.so", "libmodel.a", "model") if shipped == NATIVE),
    ]
    findings = judge(p, results)
    result = Built(
        met=all(one.met for one in findings),
        demands=findings,
        artefact=str(p.out / shipped),
        report=str(p.out / "report.html"),
        fmeda=str(p.out / FMEDA) if FMEDA in written else None,
        ran=ran,
        stages=results,
        limits=_limits(p, stamps),
        hashes=listed | {name: hashes(p.out / name) for name in made},
        machines=list({digest(stamp.machine): stamp.machine for stamp in stamps.values()}.values()),
        seed=p.seed,
    )
    write_text(p.out / "report.json", json.dumps({"version": REPORT_VERSION, **result.to_dict()}, indent=1))
    sections = {name: stamp.section for name, stamp in stamps.items()}
    write_page(result.report, "build.html", model=p.model.name, built=result, parts=sections, shipped=shipped)
    hashes.save()
    (p.out / _UNFINISHED).unlink(missing_ok=True)
    return result
