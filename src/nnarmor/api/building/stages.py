"""Running one stage: a call of the command of the same name, and its part of the report."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import nnarmor
from nnarmor.api.building.layout import CAMPAIGN, FMEDA, NATIVE, Step
from nnarmor.api.building.options import check_options
from nnarmor.api.building.project import Project
from nnarmor.base.errors import warn
from nnarmor.base.files import write_text
from nnarmor.base.result import plain
from nnarmor.evaluation.shipped import measure_shipped, unchecked
from nnarmor.formats.models import companions, save_model
from nnarmor.formats.sources import Data, Rows
from nnarmor.native.folder import find_compiler
from nnarmor.protection.compiler import PLAN_FILE
from nnarmor.protection.fmeda import campaign_fmeda
from nnarmor.report.sections import render_section
from nnarmor.runtime.deployed import open_deployed
from nnarmor.runtime.subject import Subject, open_subject
from nnarmor.sanitizers.quantise import check_quantisable, measure_loss, quantise

_CAMPAIGN_IMAGES = 32


@dataclass(frozen=True)
class Outcome:
    result: dict[str, Any]
    section: str = ""
    also_read: list[Path] = field(default_factory=list)


class Stages:
    """One method a stage."""

    def __init__(self, project: Project) -> None:
        self._project, self._out, self._options = project, project.out, check_options(project)
        self._seed, self._native = project.seed, self._options.get("compile", {})
        if "compile" in project.stages:
            find_compiler(self._native.get("cc"))

    def _data(self, part: str) -> Data:
        one = self._project.data[part]
        return Rows(one.path, *one.rows) if one.rows else one.path

    def forget(self, step: Step) -> None:
        """Drop what a run with other inputs or settings left to resume from."""
        (self._out / "stages" / f"{step.name}.checkpoint").unlink(missing_ok=True)
        if step.name == "inject" and (self._out / CAMPAIGN / "campaign.json").exists():
            shutil.rmtree(self._out / CAMPAIGN)

    def run(self, step: Step) -> Outcome:
        paths = (self._out / name for name in (*step.reads[:1], *step.writes[:1]))
        return getattr(self, step.name)(step, *paths, **self._options.get(step.name, {}))

    def convert(self, step: Step, target: Path, **options: Any) -> Outcome:
        subject = open_subject(self._project.model, self._data("test"), **options)
        subject.settings.store(subject.model)
        (result := nnarmor.convert(subject.model)).save(target)
        return Outcome(result.to_dict(), also_read=companions(self._project.model))

    def train(self, step: Step, source: Path, target: Path, **options: Any) -> Outcome:
        checkpoint = self._out / "stages" / "train.checkpoint"
        result = nnarmor.train(source, self._data("train"), checkpoint=checkpoint, seed=self._seed, **options)
        result.save(target)
        return Outcome(result.to_dict())

    def quantise(self, step: Step, source: Path, target: Path) -> Outcome:
        check_quantisable(subject := open_subject(source, None))
        images, test = subject.images(self._data("train"), part="train"), subject.images(self._data("test"))
        quantised = Subject(
            quantise(subject, images, np.arange(len(images)), self._seed), None, subject.settings
        )
        quantised.settings.store(quantised.model)
        save_model(quantised.model, target)
        return Outcome(plain(measure_loss(subject, quantised, test, test.spread(2000, self._seed))))

    def harden(self, step: Step, source: Path, target: Path, **options: Any) -> Outcome:
        validation = self._data("validation") if "validation" in self._project.data else None
        result = nnarmor.harden(
            source, self._data("train"), validation=validation, seed=self._seed, **options
        )
        result.save(target)
        return Outcome(result.to_dict())

    def inject(self, step: Step, source: Path, target: Path, **options: Any) -> Outcome:
        options.setdefault("samples", _CAMPAIGN_IMAGES)
        report = self._out / "stages" / "campaign.html"
        result = nnarmor.inject(
            source, self._data(step.data[0]), target, report=report, seed=self._seed, **options
        )
        if FMEDA in step.writes:
            write_text(self._out / FMEDA, campaign_fmeda(result))
        return Outcome(result.to_dict(), render_section("campaign", result))

    def protect(self, step: Step, source: Path, target: Path, /, **options: Any) -> Outcome:
        """For the native target this compiles too, so that the campaign meets what ships."""
        files: dict[str, Any] = {
            "campaign": self._out / CAMPAIGN if CAMPAIGN in step.reads else None,
            "fmeda": self._out / FMEDA,
        }
        result = nnarmor.protect(
            source, self._data(step.data[0]), target, seed=self._seed, **files, **self._native, **options
        )
        return Outcome(result.to_dict(), render_section("protection", result))

    def compile(self, step: Step, source: Path, target: Path, **options: Any) -> Outcome:
        return Outcome(nnarmor.compile(source, target, **options).to_dict())

    @contextlib.contextmanager
    def _runnable(self, shipped: Path) -> Iterator[Path]:
        """A cross-compiled model cannot run here, so its source is built for this machine."""
        if shipped.name != NATIVE or find_compiler(self._native.get("cc")) == find_compiler(None):
            yield shipped
            return
        warn("The model is cross-compiled: its figures are of the same source, built for this machine.")
        with tempfile.TemporaryDirectory() as folder:
            plan = shipped / PLAN_FILE if "protect" in self._options else None
            nnarmor.compile(shipped, Path(folder, NATIVE), plan=plan)
            yield Path(folder, NATIVE)

    def verify(self, step: Step, shipped: Path, **options: Any) -> Outcome:
        if open_subject(shipped, None).quantised:
            warn(
                "Nothing is proved: the model ships quantised, "
                "and a proof of the float model does not hold for it."
            )
            return Outcome({})
        report = self._out / "stages" / "verification.html"
        result = nnarmor.verify(shipped, self._data("test"), report=report, seed=self._seed, **options)
        return Outcome(result.to_dict(), render_section("verification", result))

    def evaluate(self, step: Step, shipped: Path, **options: Any) -> Outcome:
        if options.get("baselines"):
            options.setdefault("calibration", self._data("train"))
        with self._runnable(shipped) as model:
            result = nnarmor.evaluate(model, self._data("test"), seed=self._seed, **options)
        return Outcome(result.to_dict(), render_section("evaluation", result))

    def measure(self, step: Step, shipped: Path) -> Outcome:
        base: Any = unchecked(open_subject(shipped, None)).model
        with self._runnable(shipped) as model, tempfile.TemporaryDirectory() as folder:
            if shipped.name == NATIVE:
                base = Path(nnarmor.compile(base, Path(folder, NATIVE)).out)
            subject, other = (open_deployed(one, None, None, 1) for one in (model, base))
            return Outcome(plain(measure_shipped(subject, other, subject.images(self._data("test")))))
