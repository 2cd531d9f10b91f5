"""`nnarmor inject`."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Sequence
from typing import Unpack

from nnarmor.base.errors import InputError, choice, warn
from nnarmor.base.files import PathLike, check_writable
from nnarmor.base.progress import announce, duration
from nnarmor.faults.campaign import run_campaign
from nnarmor.faults.cluster import open_workers
from nnarmor.faults.criterion import find_criterion
from nnarmor.faults.ledger import Ledger
from nnarmor.faults.results import Campaign, find_example, layer_result
from nnarmor.faults.sites import KINDS, choose_layers, find_strata
from nnarmor.faults.store import Design, Store
from nnarmor.faults.trials import Criterion, Job, Trials
from nnarmor.formats.images import feed_digest
from nnarmor.formats.models import ModelLike, external_folder, fingerprint, model_name, serialize
from nnarmor.formats.preprocessing import ReadOptions
from nnarmor.formats.sources import Data
from nnarmor.runtime.diagnose import check_preprocessing
from nnarmor.runtime.subject import open_subject
from nnarmor.runtime.tasks.task import Criteria
from nnarmor.runtime.workload import Workload, measure_layers


def _check_plan(faults: int | None, margin: float | None, confidence: float, sampling: str | None) -> str:
    if faults is not None and (margin is not None or sampling not in (None, "uniform")):
        raise InputError(
            "--faults fixes the sample, which leaves nothing to --margin or --sampling: drop one."
        )
    if faults is not None and faults < 1:
        raise InputError(f"--faults is {faults}: give at least 1.")
    for flag, value, example in (("--margin", margin, 0.01), ("--confidence", confidence, 0.95)):
        if value is not None and not 0 < value < 1:
            raise InputError(f"{flag} is {value:g}: give a rate between 0 and 1, like {example}.")
    if faults is None:
        choice("--sampling", sampling or "stratified", ("stratified", "paper"))
    return "uniform" if faults else sampling or "stratified"


def _announce(design: Design, work: dict[str, Workload], workers: int) -> None:
    """A fault costs about the layers from the next but one, and a little for the rest."""
    times = [one.seconds for one in work.values()]
    ledgers = [Ledger(design, n) for n in range(len(design.layers))]
    costs = [0.8 * sum(times[list(work).index(one.name) + 2 :]) + 0.04 * sum(times) for one in ledgers]
    least = [sum(piece.count for piece in one.next_round()) for one in ledgers]
    plans = least, [max(n, one.worst_case) for n, one in zip(least, ledgers, strict=True)]
    seconds = [
        sum(n * (t * design.images + 2e-4) for n, t in zip(p, costs, strict=True)) / workers for p in plans
    ]
    counts = " to ".join(dict.fromkeys(f"{sum(plan):,}" for plan in plans))
    spans = " to ".join(dict.fromkeys(map(duration, seconds)))
    images = f"{design.images:,} image" + "s" * (design.images > 1)
    layers = f"{len(ledgers)} layer" + "s" * (len(ledgers) > 1)
    announce(f"{counts} faults in {layers}, each on {images}: expect about {spans}.")


def inject(
    model: ModelLike,
    data: Data,
    out: PathLike | None = None,
    *,
    margin: float | None = None,
    confidence: float = 0.95,
    sampling: str | None = None,
    faults: int | None = None,
    site: str = "weights",
    bits: str | Sequence[int] | None = None,
    kind: str = "flip",
    biases: bool = False,
    layers: Sequence[str] | None = None,
    samples: int | None = None,
    min_score: float = Criteria.min_score,
    overlap: float = Criteria.overlap,
    score_tolerance: float = Criteria.score_tolerance,
    size_tolerance: float = Criteria.size_tolerance,
    centre_tolerance: float = Criteria.centre_tolerance,
    pixel_tolerance: float = Criteria.pixel_tolerance,
    value_tolerance: float = Criteria.value_tolerance,
    criterion: Criterion | str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    report: PathLike | None = None,
    seed: int = 0,
    **options: Unpack[ReadOptions],
) -> Campaign:
    """Corrupt one bit at a time, layer by layer, and count the answers that change.

    The rows go into the folder `out`, where the same call resumes. `docs/faults.md` describes each option.
    """
    start, plan = time.monotonic(), _check_plan(faults, margin, confidence, sampling)
    criteria = Criteria(
        min_score,
        overlap,
        score_tolerance,
        size_tolerance,
        centre_tolerance,
        pixel_tolerance,
        value_tolerance,
    )
    choice("--kind", kind, KINDS)
    if (workers is not None and scheduler is not None) or (workers is not None and workers < 1):
        raise InputError("Give either --workers, from 1, or --scheduler.")
    if biases and site != "weights":
        raise InputError("--biases belongs to --site weights: drop one.")
    if report is not None:
        check_writable(report)
    judge, judge_name = find_criterion(criterion)
    subject = open_subject(model, data, **options)
    chosen = choose_layers(subject, [layers] if isinstance(layers, str) else layers)
    strata = {layer.name: tuple(find_strata(subject, layer, site, bits, biases)) for layer in chosen}
    if (remote := bool(workers or scheduler)) and external_folder(subject.model):
        raise InputError("A model over 2 GB cannot be sent to workers: drop --workers and --scheduler.")
    images = subject.images(data)
    check_preprocessing(subject, images)
    feed = images.held(samples, seed).feed
    job = Job(serialize(subject.model) if remote else b"", subject.settings, feed, kind, criteria, judge)
    trials = Trials(job, subject)
    design = Design(
        model=fingerprint(subject.model),
        weights=subject.identity,
        data=feed_digest(feed),
        images=trials.images,
        task=" ".join([subject.task.name, *subject.task.values, getattr(subject.task, "layout", "")]).strip(),
        layers=strata,
        site=site,
        kind=kind,
        sampling=plan,
        faults=faults,
        margin=None if faults else margin or 0.01,
        confidence=confidence,
        criteria=criteria,
        criterion=judge_name,
        seed=seed,
        piece=max(4, min(128, 1024 // trials.images)),
    )
    if few := [name for name, own in strata.items() if sum(one.size for one in own) < (faults or 0)]:
        warn(
            f"{len(few)} layers, such as {few[0]}, have fewer than {faults:,} sites: each site is tried once."
        )
    with contextlib.nullcontext(out) if out is not None else tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        store.begin(design)
        work = measure_layers(subject, feed)
        _announce(design, work, workers or 1)
        connect = functools.partial(open_workers, trials, workers, scheduler, design.dumps())
        ledgers, resumed = run_campaign(design, store, connect)
        example = find_example(trials, store, ledgers) if report is not None else None
    if subject.task.name == "detect" and not ledgers[0].sums["objects"].total.any():
        warn(
            "The model detects nothing in these images, so no object can be lost: check them and --min-score."
        )
    result = Campaign(
        layers=[layer_result(ledger, work[ledger.name], trials) for ledger in ledgers],
        faults=sum(ledger.done for ledger in ledgers),
        resumed=resumed,
        images=trials.images,
        task=subject.task.name,
        site=site,
        kind=kind,
        sampling=plan,
        margin=design.margin,
        confidence=confidence,
        criteria=criteria,
        criterion=judge_name,
        model=model_name(model),
        out=None if out is None else str(out),
        seconds=time.monotonic() - start,
        skipped=images.skipped,
        seed=seed,
        _example=example,
    )
    if report is not None:
        from nnarmor.report.sections import write_report

        write_report(report, result.model, campaign=result)
    return result
