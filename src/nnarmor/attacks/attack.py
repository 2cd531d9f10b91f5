"""What every attack shares. Above all, a win is checked here, on the real model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from nnarmor.base.errors import InputError, require
from nnarmor.formats.images import Batch, Feed, Images
from nnarmor.runtime.subject import Subject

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
    """The model under attack."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.classifier = subject, subject.need_classifier("An attack")
        self.session = subject.session([self.classifier.logits])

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
    tried: int
    wins: Batch


class Attack(ABC):
    """`radius` bounds the change of each pixel, in units from 0 to 1."""

    must_fool: ClassVar[bool] = True  # whether only a right answer made wrong counts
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
            feed = target.feed(self._inside(target, attacked, pixels), feed)
            won = np.flatnonzero((target.answers(feed) != answers[right]) | (not self.must_fool))
            feed = take(feed, won)
            yield Outcome(len(right), Batch(batch.rows[right][won], feed[target.subject.image.name], feed))

    def _inside(self, target: Target, attacked: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """Within the radius and the pixel range, even once an integer input has rounded it."""
        radius = np.float32(self.radius)
        if target.subject.image.dtype.kind in "iu":
            levels = target.subject.pixels.gain
            radius = np.floor(radius * levels + 1e-3) / levels
        return attacked.clip(pixels - radius, pixels + radius).clip(0, 1)
