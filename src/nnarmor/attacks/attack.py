"""What every attack shares. Above all, a win is checked here, on the real model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from nnarmor.base.errors import InputError, require
from nnarmor.formats.images import Batch, Feed, Images
from nnarmor.runtime.session import Session
from nnarmor.runtime.subject import ALARM, Subject
from nnarmor.runtime.tasks.task import Outputs

if TYPE_CHECKING:
    from nnarmor.runtime.differentiable import Differentiable


def pixels_of(subject: Subject, x: np.ndarray) -> np.ndarray:
    """The images as pixels. A radius or a camera fault has no meaning unless they lie from 0 to 1."""
    pixels = subject.pixels.from_input(x)
    if not (pixels.min() >= -0.01 and pixels.max() <= 1.01):
        raise InputError(
            f"The images span {pixels.min():.3g} to {pixels.max():.3g} in pixel units, not 0 to 1: "
            "say how they were scaled with --pixel-range, --mean and --std."
        )
    return pixels.clip(0, 1)


class Target:
    """The model under attack. `checks` names its sanitizer's values, and `gate` takes its queries."""

    def __init__(
        self,
        subject: Subject,
        checks: Sequence[str] = (),
        gate: Callable[[Feed], Outputs | None] | None = None,
    ) -> None:
        self.subject, self.classifier, self._checks = subject, subject.need_classifier("An attack"), checks
        self.session, self.gate, self.queries = subject.session([self.classifier.logits]), gate, 0

    @cached_property
    def guarded(self) -> "Differentiable":
        """With the sanitizer's checks as further outputs."""
        if not self._checks:
            raise InputError(
                "The adaptive attack needs a sanitizer to adapt to: harden the model, or use pgd."
            )
        return type(self.differentiable)(self.subject, self._checks)

    @cached_property
    def _alarm(self) -> Session:
        return self.subject.session([ALARM])

    def alarms(self, feed: Feed) -> np.ndarray:
        return (
            self._alarm.run(feed)[ALARM]
            if self.subject.hardened
            else np.zeros(self.session.count(feed), bool)
        )

    def margins(self, feed: Feed, labels: np.ndarray) -> np.ndarray:
        """One query for each image: its label's lead over the other classes, or infinity if it is refused."""
        self.queries += len(labels)
        outputs = self.gate(feed) if self.gate else self.session.run(feed)
        if outputs is None:
            return np.full(1, np.inf)
        z = self.classifier.rows(outputs if self.classifier.logits in outputs else self.session.run(feed))
        own = np.arange(z.shape[1]) == labels[:, None]
        return np.nan_to_num(z[own] - np.where(own, -np.inf, z).max(1), nan=np.inf)

    @cached_property
    def differentiable(self) -> "Differentiable":
        require("torch", "torch", "A gradient attack")
        from nnarmor.runtime.differentiable import Differentiable

        return Differentiable(self.subject)

    def feed(self, pixels: np.ndarray, feed: Feed) -> Feed:
        return {**feed, self.subject.image.name: self.subject.pixels.to_input(pixels)}

    def answers(self, feed: Feed) -> np.ndarray:
        return self.classifier.answers(self.session.run(feed))


@dataclass(frozen=True)
class Outcome:
    """Some attacked images. `right` marks those that were answered rightly before."""

    batch: Batch
    labels: np.ndarray
    answers: np.ndarray
    alarms: np.ndarray
    right: np.ndarray
    won: np.ndarray


class Attack(ABC):
    """`radius` bounds the change of each pixel, in units from 0 to 1."""

    must_fool: ClassVar[bool] = True  # whether only a right answer made wrong counts
    must_evade: ClassVar[bool] = False  # whether a win must also raise no alarm
    radius: float = 1.0

    def prepare(self, target: Target) -> None:
        """Refuse a model that the attack cannot handle, before any long work."""
        _ = target.differentiable

    @abstractmethod
    def perturb(
        self, target: Target, pixels: np.ndarray, labels: np.ndarray, feed: Feed, rng: np.random.Generator
    ) -> np.ndarray:
        """The attacked pixels."""

    def run(
        self, target: Target, images: Images, rows: np.ndarray, seed: int, label: str
    ) -> Iterator[Outcome]:
        """Attack the given rows. An image with no label counts as rightly answered."""
        rng, take = np.random.default_rng(seed), target.session.take
        for batch in images.batches(rows, f"{label} on"):
            answers = target.answers(batch.feed)
            labels = answers if images.labels is None else images.labels[batch.rows]
            right = np.flatnonzero((labels == answers) | (labels < 0) | (not self.must_fool))
            if not len(right):
                continue
            feed, pixels = take(batch.feed, right), pixels_of(target.subject, batch.x[right])
            attacked = self.perturb(target, pixels, answers[right], feed, rng)
            feed = target.feed(self.inside(target, attacked, pixels), feed)
            now, alarms, before = target.answers(feed), target.alarms(feed), answers[right]
            truth = np.where(labels[right] < 0, before, labels[right])
            won = (before == truth) & (now != truth) & ~(alarms & self.must_evade)
            yield Outcome(
                Batch(batch.rows[right], feed[target.subject.image.name], feed),
                truth,
                now,
                alarms,
                before == truth,
                won,
            )

    def inside(self, target: Target, attacked: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """Within the radius and the pixel range, even once an integer input has rounded it."""
        radius = np.float32(self.radius)
        if target.subject.image.dtype.kind in "iu":
            levels = target.subject.pixels.gain
            radius = np.floor(radius * levels + 1e-3) / levels
        return attacked.clip(pixels - radius, pixels + radius).clip(0, 1)
