"""Running mutants: which are findings, how near the others came, and which neurons they cover."""

from dataclasses import dataclass

import numpy as np

from nnarmor.attacks.attack import pixels_of
from nnarmor.base.errors import InputError, warn
from nnarmor.evaluation.fuzzing.mutations import apply
from nnarmor.formats.images import Batch, Feed
from nnarmor.graph import walk
from nnarmor.runtime.deployed import Deployed
from nnarmor.runtime.session import Session
from nnarmor.runtime.subject import ALARM, Subject
from nnarmor.runtime.tasks.task import Criteria, Outputs
from nnarmor.sanitizers.insert import SanitizerRecord
from nnarmor.sanitizers.probes import Probes
from nnarmor.sanitizers.taps import layer_taps, read_taps

_COVERED = 0.9  # of the way from a layer's least neuron to its largest


@dataclass(frozen=True)
class Judged:
    x: np.ndarray
    found: np.ndarray  # the wrong class, or 0 for any failure of another task; -1 for no finding
    margins: np.ndarray
    alarms: np.ndarray
    active: np.ndarray


class Oracle:
    """A finding is a wrong answer, or with `against`, one on which the two models disagree."""

    def __init__(
        self, subject: Subject, against: Subject | None, seeds: Batch, labels: np.ndarray | None
    ) -> None:
        self.subject, self._against, self._seeds, task = subject, against, seeds, subject.task
        self._pixels, wanted = pixels_of(subject, seeds.x), [*task.values, *[ALARM] * subject.hardened]
        self._plain = self._tapped = subject.session(wanted)
        self._taps, self.widths = "", list[int]()
        if (record := SanitizerRecord.find(subject.model)) and record.taps:
            self._taps, self.widths = record.taps, [width for _, width in record.neurons]
            self._tapped = subject.session([*wanted, self._taps])
        elif isinstance(subject, Deployed):
            warn("The native model has no sanitizer, and so no taps: the search runs without coverage.")
        else:
            probes, taps = Probes(subject), layer_taps(subject)
            self._taps = walk.name_of(read_taps(probes.b, subject.facts, taps))
            self.widths = [t.neurons for t in taps]
            self._tapped = Session(probes.model, subject.batch, [*wanted, self._taps])
        if against:
            classes = [one.classifier and one.classifier.classes for one in (subject, against)]
            if (
                against.task.name != task.name
                or classes[0] != classes[1]
                or against.pixels.size != subject.pixels.size
            ):
                raise InputError(
                    "The two models differ in their task, classes or image size: give two builds of one."
                )
            self._other = against.session(against.task.values)
        pieces = np.array_split(np.arange(len(seeds.x)), -(-len(seeds.x) // 16))
        runs = (self._plain.run(self._plain.take(seeds.feed, rows)) for rows in pieces)
        self._expected = [answer for outputs in runs for answer in task.read(outputs, Criteria())]
        self.labels, self.goals = np.full(len(seeds.x), -1), np.ones((len(seeds.x), 1), bool)
        if subject.classifier:
            own = np.array(self._expected)
            self.labels = own if labels is None else np.where(labels < 0, own, labels)
            self.goals = np.ones((len(own), subject.classifier.classes), bool)
            if not against:  # a seed that is already wrong has nothing to find
                self.goals &= (np.arange(subject.classifier.classes) != own[:, None]) & (own == self.labels)[
                    :, None
                ]

    def _active(self, outputs: Outputs, count: int) -> np.ndarray:
        if self._taps not in outputs:
            return np.zeros((count, sum(self.widths)), bool)
        neurons, starts = outputs[self._taps], np.cumsum([0, *self.widths[:-1]])
        low, high = (extreme.reduceat(neurons, starts, 1) for extreme in (np.minimum, np.maximum))
        return neurons > (low + _COVERED * (high - low)).repeat(self.widths, 1)

    def _others(self, feed: Feed, pixels: np.ndarray) -> object:
        assert self._against is not None
        s = self._against
        turned = pixels[:, ::-1] if s.settings.bgr != self.subject.settings.bgr else pixels
        given = {**feed, s.image.name: s.pixels.to_input(turned)}
        return s.task.read(self._other.run({name: given[name] for name in self._other.inputs}), Criteria())

    def __call__(self, seeds: np.ndarray, changes: np.ndarray, tapped: bool = True) -> Judged:
        """Without `tapped`, on the model just as it is."""
        s, pixels = self.subject, apply(self._pixels[seeds], changes)
        feed = {**self._plain.take(self._seeds.feed, seeds), s.image.name: s.pixels.to_input(pixels)}
        outputs = (self._tapped if tapped else self._plain).run(feed)
        answers, margins = s.task.read(outputs, Criteria()), np.zeros((len(seeds), 1))
        expected = self._others(feed, pixels) if self._against else [self._expected[seed] for seed in seeds]
        if s.classifier:
            z = np.nan_to_num(s.classifier.rows(outputs))
            top = np.sort(z, 1)[:, -2:]
            margins = np.where(z < top[:, 1:], z - top[:, 1:], top[:, :1] - top[:, 1:])
            found = np.where(answers != np.array(expected), z.argmax(1), -1)
        else:
            before = np.array(expected) if isinstance(answers, np.ndarray) else expected
            found = s.task.compare(before, answers, Criteria()).failed - 1
        alarms = outputs.get(ALARM, np.zeros(len(seeds), bool))
        return Judged(feed[s.image.name], found, margins, alarms, self._active(outputs, len(seeds)))
