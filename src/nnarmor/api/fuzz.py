"""`nnarmor fuzz`."""

import math
import time as clock
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np

from nnarmor.base.errors import InputError, warn
from nnarmor.base.files import PathLike, check_writable, existing
from nnarmor.evaluation.fuzzing.mutations import COLUMNS, Bounds
from nnarmor.evaluation.fuzzing.oracle import Oracle
from nnarmor.evaluation.fuzzing.results import Fuzzed, Moment
from nnarmor.evaluation.fuzzing.run import Fuzzer, Identity
from nnarmor.evaluation.proofs import Counterexample
from nnarmor.formats.bundles import read_bundle, write_arrays
from nnarmor.formats.images import Batch, Images, feed_digest
from nnarmor.formats.models import ModelLike, fingerprint, model_name
from nnarmor.formats.preprocessing import ReadOptions
from nnarmor.formats.sources import Data
from nnarmor.runtime.deployed import open_deployed
from nnarmor.runtime.diagnose import check_preprocessing

_FINDINGS, _STATE, _SHOWN = "findings.npz", "state.npz", 12


def _replay(fuzzer: Fuzzer, oracle: Oracle, folder: PathLike, identity: Identity, batch: int) -> int:
    with read_bundle(existing(folder, "search") / _STATE, Identity, "fuzzing state", "fuzz again") as (
        old,
        state,
    ):
        if old.data != identity.data:
            raise InputError(
                f"The findings in {folder} are of other images: give its --data, --samples and --seed."
            )
        rows = state["findings"]
    if lost := len({seed for seed in rows[:, 0].astype(int) if not oracle.goals[seed].any()}):
        warn(
            f"The model is now wrong on {lost} of the seeds themselves: "
            "their findings are not counted, nor mended."
        )
    for start in range(0, len(rows), batch):
        own, changes = rows[start : start + batch, 0].astype(int), rows[start : start + batch, 4:]
        judged = oracle(own, changes)
        fuzzer.keep(own, changes, np.where(oracle.goals[own].any(1), judged.found, -1), judged.alarms)
    return len(rows)


def _confirmed(fuzzer: Fuzzer, oracle: Oracle, seeds: Batch, batch: int) -> dict[str, np.ndarray]:
    """Each finding is made again from its seed and its changes, and run on the model as it ships."""
    table = np.array([[*key, *rest] for key, rest in fuzzer.findings.items()]).reshape(-1, 4 + len(COLUMNS))
    x, held, alarms = [seeds.x[:0]], [np.zeros(0, bool)], [np.zeros(0, bool)]
    for part in np.split(table, range(batch, len(table), batch)) if len(table) else ():
        judged = oracle(part[:, 0].astype(int), part[:, 4:], tapped=False)
        held.append(judged.found == part[:, 1])
        x.append(judged.x[held[-1]])
        alarms.append(judged.alarms[held[-1]])
    table = table[np.concatenate(held)]
    own, answers, queries = table[:, :3].astype(np.int64).T
    named = {"x": np.concatenate(x), "y": oracle.labels[own], "seed": seeds.rows[own], "answer": answers}
    return {**named, "alarm": np.concatenate(alarms), "query": queries, "mutations": table[:, 4:]}


def _examples(
    oracle: Oracle, images: Images, seeds: Batch, found: dict[str, np.ndarray]
) -> list[Counterexample]:
    s, firsts, examples = oracle.subject, np.unique(found["seed"], return_index=True)[1], []
    for i in sorted(firsts, key=lambda i: (found["alarm"][i], i))[:_SHOWN]:
        clean, changed = s.pixels.viewable(
            np.stack([seeds.x[seeds.rows.searchsorted(found["seed"][i])], found["x"][i]])
        )
        label, answer = (
            s.class_name(found[key][i]) if s.classifier else word
            for key, word in (("y", "seed"), ("answer", "changed"))
        )
        note = "" if not s.hardened else ", alarm" if found["alarm"][i] else ", no alarm"
        examples.append(
            Counterexample(images.source.item_name(found["seed"][i]), label, answer + note, clean, changed)
        )
    return examples


def fuzz(
    model: ModelLike,
    data: Data,
    out: PathLike | None = None,
    *,
    queries: int | None = None,
    time: float | None = None,
    blind: bool = False,
    against: ModelLike | None = None,
    replay: PathLike | None = None,
    shift: float = Bounds.shift,
    scale: float = Bounds.scale,
    rotate: float = Bounds.rotate,
    contrast: float = Bounds.contrast,
    brightness: float = Bounds.brightness,
    blur: bool = True,
    samples: int = 1000,
    report: PathLike | None = None,
    seed: int = 0,
    **options: Unpack[ReadOptions],
) -> Fuzzed:
    """Search bounded changes of at most `samples` images for wrong answers, within `queries` or `time`.

    The findings go into the folder `out`, where a search with a larger budget goes on. `docs/threats.md`
    describes each option.
    """
    start, bounds = clock.monotonic(), Bounds(shift, scale, rotate, contrast, brightness, blur)
    budgets = [budget for budget in (queries, time) if budget is not None]
    if bool(budgets) == (replay is not None) or not all(0 < budget < math.inf for budget in budgets):
        raise InputError("Give a budget above zero, as --queries or --time, or else --replay.")
    for path in filter(None, (out and Path(out, _FINDINGS), report)):
        check_writable(path)
    subject = open_deployed(model, data, **options)
    other = None if against is None else open_deployed(against, data, **options)
    if not (subject.classifier or other) and (shift or scale or rotate):
        warn("Moving an image moves its boxes and masks too, so only contrast, brightness and blur are used.")
        bounds = replace(bounds, shift=0, scale=0, rotate=0)
    images = subject.images(data)
    check_preprocessing(subject, images)
    seeds = images.held(samples, seed)
    oracle = Oracle(subject, other, seeds, None if images.labels is None else images.labels[seeds.rows])
    digests = fingerprint(subject.model), fingerprint(other.model) if other else None
    identity = Identity(
        model=digests[0],
        against=digests[1],
        data=feed_digest(seeds.feed),
        bounds=bounds,
        blind=blind,
        seed=seed,
    )
    if replay is not None and out is not None and Path(out, _STATE).exists():
        raise InputError(
            f"{out} holds a search, whose findings a replay would replace: choose another folder."
        )
    fuzzer = Fuzzer(oracle, identity, None if out is None else Path(out, _STATE), images.batch_size)
    resumed, began = fuzzer.queries, clock.monotonic()
    if replay is None:
        fuzzer.run(queries, time)
    spent = fuzzer.queries if replay is None else _replay(fuzzer, oracle, replay, identity, images.batch_size)
    speed = (spent - resumed) / (clock.monotonic() - began) if spent > resumed else None
    found, neurons = _confirmed(fuzzer, oracle, seeds, images.batch_size), len(fuzzer.search.covered)
    if out is not None:
        write_arrays(Path(out, _FINDINGS), found)
    moments = dict.fromkeys(
        [*fuzzer.history, (spent, len(fuzzer.findings), int(fuzzer.search.covered.sum()))]
    )
    history = [
        Moment(q, n, covered / neurons if neurons and replay is None else None) for q, n, covered in moments
    ]
    result = Fuzzed(
        findings=len(found["y"]),
        silent=int((~found["alarm"]).sum()) if subject.hardened else None,
        seeds=int(oracle.goals.any(1).sum()),
        seeds_broken=len(set(found["seed"].tolist())),
        queries=spent,
        resumed=resumed,
        queries_per_second=speed,
        coverage=history[-1].coverage,
        history=history,
        blind=blind,
        bounds=bounds,
        model=model_name(model),
        against=None if against is None else model_name(against),
        out=None if out is None else str(out),
        seconds=clock.monotonic() - start,
        skipped=images.skipped,
        seed=seed,
        _arrays=found,
        _examples=_examples(oracle, images, seeds, found),
    )
    if report is not None:
        from nnarmor.report.sections import write_report

        write_report(report, result.model, fuzzing=result)
    return result
