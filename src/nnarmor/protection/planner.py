"""From a demand to a built artefact whose cost has been measured."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnarmor.native.plan import Plan
from nnarmor.protection.artefacts import Artefact
from nnarmor.protection.demand import Demand
from nnarmor.protection.results import Step
from nnarmor.protection.selection import UNPROTECTED, Option, cheapest, within
from nnarmor.runtime.deployed import BackendSession
from nnarmor.runtime.session import Session
from nnarmor.runtime.timing import Cost, compare, compare_sessions

Options = Mapping[str, Sequence[Option]]

_TRIES = 5
_TIMING_SECONDS, _TIMING_RUNS = 1.0, 40


@dataclass(frozen=True)
class Built:
    """For `periodic`, `ratio` counts the self-tests: as planned, or with no safety time one a run."""

    chosen: dict[str, Option]
    plan: Plan
    session: Session
    folder: Path
    cost: Cost
    ratio: float
    test_cost: float | None = None


def _build(
    artefact: Artefact, demand: Demand, chosen: dict[str, Option], work: Path, run_seconds: float
) -> Built:
    layers = {name: option.diagnostic for name, option in chosen.items()}
    plan = Plan(pattern=demand.pattern, layers=layers, model=artefact.subject.identity)
    folder = Path(tempfile.mkdtemp(dir=work))
    session, batch = artefact.build(plan, folder), artefact.subject.batch or 1
    seconds = min(10, max(_TIMING_SECONDS, 2 * _TIMING_RUNS * run_seconds))
    cost = compare_sessions(artefact.plain, session, artefact.first, batch, seconds)
    if demand.pattern != "periodic":
        return Built(chosen, plan, session, folder, cost, cost.ratio.value)
    assert isinstance(session, BackendSession)
    test = compare(lambda: artefact.plain.once(artefact.first), session.backend.self_test, batch, seconds / 2)
    if demand.safety_time is None:
        return Built(chosen, plan, session, folder, cost, test.ratio.value, test.ratio.value)
    # A fault just behind its layer's check is found only at the end of the next test.
    runs = min(2**31 - 1, math.floor((demand.safety_time - 2 * test.seconds) / cost.seconds))
    plan = plan.model_copy(update={"runs_per_test": max(runs, 0)})
    return Built(chosen, plan, session, folder, cost, 1 + test.ratio.value / max(runs, 1), test.ratio.value)


def plan_and_build(
    artefact: Artefact,
    demand: Demand,
    options: Options,
    danger: Mapping[str, float] | None,
    work: Path,
    run_seconds: float,
) -> Built:
    """With a budget alone, a plan that proves too slow is made again with less time."""
    if danger is None:
        return _build(
            artefact,
            demand,
            {n: cheapest(own, demand.least) for n, own in options.items()},
            work,
            run_seconds,
        )
    assert demand.budget is not None
    tests = max(1, (demand.safety_time or 0) / run_seconds - 2) if demand.pattern == "periodic" else 1
    spare = ((demand.budget - 1) * tests - bool(demand.safety_time)) * run_seconds
    for attempt in range(_TRIES):
        chosen = (
            within(options, danger, spare) if attempt < _TRIES - 1 else dict.fromkeys(options, UNPROTECTED)
        )
        built = _build(artefact, demand, chosen, work, run_seconds)
        spent = sum(o.seconds for o in chosen.values())
        if built.ratio <= demand.budget or not spent:
            break
        spare = spent * min(0.9, 0.95 * (demand.budget - 1) / (built.ratio - 1))
    return built


def frontier(options: Options, danger: Mapping[str, float], run_seconds: float) -> list[Step]:
    top = sum(cheapest(own, max(o.coverage for o in own)).seconds for own in options.values())
    steps = []
    for seconds in np.linspace(0, 1.001 * top, 17):
        chosen = within(options, danger, seconds)
        spent, caught = (
            sum(values)
            for values in zip(*((o.seconds, danger[n] * o.coverage) for n, o in chosen.items()), strict=True)
        )
        steps.append(Step(1 + spent / run_seconds, caught))
    return list(dict.fromkeys(steps))
