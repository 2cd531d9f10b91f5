"""Projected gradient descent in the L-infinity ball (Madry et al.), from a random start.

    x ← clip(x + step · sign ∇ cross-entropy)

Steps are 2/255 at most, and are counted in tens: 10 for a radius of 8/255, 40 for 0.3.
"""

import math

import numpy as np

from nnarmor.attacks.attack import Attack, Target
from nnarmor.formats.images import Feed


class Pgd(Attack):
    def __init__(self, radius: float) -> None:
        self.radius, self._step = radius, min(2 / 255, radius / 4)
        self._steps = 10 * math.ceil(radius / self._step / 10) if radius else 0

    def perturb(
        self, target: Target, pixels: np.ndarray, labels: np.ndarray, feed: Feed, rng: np.random.Generator
    ) -> np.ndarray:
        low, high = np.maximum(pixels - self.radius, 0), np.minimum(pixels + self.radius, 1)
        x = (pixels + self.radius * (2 * rng.random(pixels.shape, np.float32) - 1)).clip(low, high)
        for _ in range(self._steps):
            x = (x + self._step * np.sign(target.differentiable.gradient(x, labels, feed)[1])).clip(low, high)
        return x
