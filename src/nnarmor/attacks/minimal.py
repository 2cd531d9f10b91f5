"""Minimal PGD: steps of 1/255 from the clean image, which stop as soon as the model is fooled.

The result lies just past a decision boundary and looks ordinary to every one-pass check.
"""

import math

import numpy as np

from nnarmor.attacks.attack import Attack, Target
from nnarmor.formats.images import Feed


class Minimal(Attack):
    def __init__(self, radius: float) -> None:
        self.radius = radius

    def perturb(
        self, target: Target, pixels: np.ndarray, labels: np.ndarray, feed: Feed, rng: np.random.Generator
    ) -> np.ndarray:
        low, high = np.maximum(pixels - self.radius, 0), np.minimum(pixels + self.radius, 1)
        x, going = pixels.copy(), np.arange(len(pixels))
        for _ in range(2 * math.ceil(self.radius * 255) + 4):
            logits, gradient = target.differentiable.gradient(
                x[going], labels[going], target.session.take(feed, going)
            )
            right = logits.argmax(1) == labels[going]
            going = going[right]
            if not len(going):
                break
            x[going] = (x[going] + np.sign(gradient[right]) / 255).clip(low[going], high[going])
        return x
