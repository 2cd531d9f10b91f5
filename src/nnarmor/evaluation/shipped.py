"""The last look at what ships: its answers, its faults and its time."""

from dataclasses import dataclass

import numpy as np

from nnarmor.base.rates import Estimate, rate
from nnarmor.formats.images import Images
from nnarmor.protection.live import strip_live
from nnarmor.runtime.subject import FAULT, Subject
from nnarmor.runtime.tasks.task import Criteria
from nnarmor.runtime.timing import Cost, compare_sessions, seconds_of
from nnarmor.sanitizers.insert import strip


@dataclass(frozen=True)
class Shipped:
    images: int
    accuracy: Estimate | None  # needs labels
    false_faults: int | None
    cost: Cost  # beside the model with no checks, in the same runtime


def unchecked(subject: Subject) -> Subject:
    """The same model with no sanitizer and no live checks."""
    model = subject.model.clone()
    strip(model)
    strip_live(model)
    return Subject(model, None, subject.settings)


def measure_shipped(subject: Subject, plain: Subject, images: Images) -> Shipped:
    session = subject.session([*subject.task.values, *[FAULT] * subject.protected])
    count = right = labelled = faults = 0
    for batch in images.batches(label="Measuring on"):
        outputs = session.run(batch.feed)
        count, faults = count + len(batch.rows), faults + int(np.sum(outputs.get(FAULT, 0)))
        if images.labels is not None:
            labels = images.labels[batch.rows]
            right += int(((subject.task.read(outputs, Criteria()) == labels) & (labels >= 0)).sum())
            labelled += int((labels >= 0).sum())
    base, other, size = plain.session(threads=1), subject.session(threads=1), subject.batch or 1
    once = seconds_of(lambda: base.run(base.pieces(batch.feed, size, 1)[0]))
    cost = compare_sessions(base, other, batch.feed, size, min(10, max(2, 80 * once)))
    return Shipped(count, rate(right, labelled), faults if subject.protected else None, cost)
