"""`nnarmor evaluate`."""

from collections.abc import Mapping, Sequence
from typing import Unpack

from nnarmor.attacks.attack import Target
from nnarmor.attacks.camera import FAULTS, SEVERITIES
from nnarmor.attacks.specs import parse_attack
from nnarmor.base.errors import InputError, some
from nnarmor.base.files import PathLike, check_writable
from nnarmor.evaluation.sets import attack_set, camera_sets, plain_set
from nnarmor.evaluation.summary import Evaluation
from nnarmor.evaluation.tally import Judge
from nnarmor.formats.images import Images
from nnarmor.formats.models import ModelLike, file_bytes, model_name
from nnarmor.formats.preprocessing import ReadOptions
from nnarmor.formats.sources import Data
from nnarmor.graph import walk
from nnarmor.runtime.deployed import open_deployed
from nnarmor.runtime.diagnose import check_preprocessing
from nnarmor.runtime.session import Session
from nnarmor.runtime.subject import Subject
from nnarmor.runtime.timing import Cost, compare_sessions
from nnarmor.sanitizers.insert import SanitizerRecord

_LARGE_BATCH, _LONGEST_RUN = 64, 1.0  # the large batch is timed if one run of it takes under a second


def _costs(subject: Subject, plain: Session, images: Images) -> list[Cost]:
    hardened, feed = subject.session(threads=1), next(images.batches()).feed
    costs = [compare_sessions(plain, hardened, feed, subject.batch or 1, seconds=0.5)]
    if subject.batch is None and costs[0].seconds * _LARGE_BATCH < _LONGEST_RUN:
        costs.append(compare_sessions(plain, hardened, feed, _LARGE_BATCH, seconds=0.5))
    return costs


def _limits(record: SanitizerRecord | None) -> list[str]:
    limits = [
        "A quiet sanitizer does not show that an answer is right.",
        "No attack here knows of the sanitizer. One that is built against it will often pass it.",
    ]
    if record is None or not record.options.thorough:
        limits.append(
            "A minimal attack, which stops once the model is fooled, passes these checks almost always."
        )
    if record and record.options.false_alarm is None:
        limits.append("The thresholds follow the paper's rules, which guarantee no false-alarm rate.")
    elif record and record.shared_images:
        limits.append("Threshold images were also fitted on, so no false-alarm rate is guaranteed.")
    elif record and not record.validated:
        limits.append(
            "The threshold was set without validation images, so the field may see more false alarms."
        )
    if record and record.options.int8:
        limits.append("Time and size are beside the int8 model without its checks, not beside the float one.")
    return [
        *limits,
        "The false-alarm rate holds for images like the clean set, and only if hardening did not use them.",
    ]


def evaluate(
    model: ModelLike,
    data: Data,
    *,
    anomalies: Mapping[str, Data] | None = None,
    attack: str | Sequence[str] = (),
    camera: bool = False,
    samples: int = 1000,
    report: PathLike | None = None,
    seed: int = 0,
    **options: Unpack[ReadOptions],
) -> Evaluation:
    """False alarms on `data`, detection of each kind of anomaly, and the cost.

    Attacks and camera faults start from at most `samples` images of `data`, drawn at random.
    """
    attacks = {spec: parse_attack(spec) for spec in ([attack] if isinstance(attack, str) else attack)}
    made = ["clean", *attacks, *(f"{fault}:{level}" for fault in FAULTS for level in SEVERITIES if camera)]
    if twice := [name for name in anomalies or {} if name in made]:
        raise InputError(f"The name {some(twice)} stands for two sets: give your anomalies another.")
    if samples < 1:
        raise InputError(f"--samples is {samples}: give at least 1.")
    if report is not None:
        check_writable(report)
    subject = open_deployed(model, data, None, 1, **options)
    if not subject.hardened:
        raise InputError("The model has no sanitizer to evaluate: run nnarmor harden on it first.")
    images, judge = subject.images(data), Judge(subject)
    strange = {name: subject.images(source, labelled=False) for name, source in (anomalies or {}).items()}
    targets = dict.fromkeys(attacks, Target(subject)) if attacks else {}
    for spec, one in attacks.items():
        one.prepare(targets[spec])
    check_preprocessing(subject, images)

    clean, rows = plain_set(judge, images, "clean"), images.spread(samples, seed)
    sets = [plain_set(judge, source, name, clean) for name, source in strange.items()]
    sets += [
        attack_set(judge, targets[spec], one, spec, images, rows, clean, seed)
        for spec, one in attacks.items()
    ]
    sets += camera_sets(judge, images, rows, clean, seed) if camera else []

    plain, record = subject.model.clone(), SanitizerRecord.find(subject.model)
    walk.keep_only(plain.graph, plain.graph.outputs[: len(subject.outputs)])
    plain.metadata_props.pop(SanitizerRecord.KEY, None)
    assert clean.alarms is not None
    result = Evaluation(
        false_alarm=clean.alarms.value,
        detected={one.name: one.alarms.value if one.alarms else None for one in sets},
        auroc={one.name: one.auroc.value if one.auroc else None for one in sets},
        clean=clean,
        sets=sets,
        cost=_costs(subject, Session(plain, subject.batch, threads=1), images),
        plain_bytes=file_bytes(plain),
        bytes=file_bytes(subject.model),
        model=model_name(model),
        sanitizer=record.options.sanitizer if record else None,
        requested_false_alarm=record.options.false_alarm if record else None,
        limits=_limits(record),
        skipped={name: why for source in (images, *strange.values()) for name, why in source.skipped.items()},
        seed=seed,
    )
    if report is not None:
        from nnarmor.report.page import write_report

        write_report(report, result.model, evaluation=result)
    return result
