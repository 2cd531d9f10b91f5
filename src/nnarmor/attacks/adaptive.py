"""PGD that knows the sanitizer. It descends on

    softplus(lead of the label) + λ Σ softplus(4 (check - 0.5))

and stops on each image once the answer is wrong and no check alarms. λ grows while an image is fooled but
alarms, and shrinks while it is not fooled.
"""

import numpy as np

from nnarmor.attacks.attack import Attack, Target
from nnarmor.formats.images import Feed

_STEPS = 80


class Adaptive(Attack):
    must_evade = True

    def __init__(self, radius: float) -> None:
        self.radius = radius

    def prepare(self, target: Target) -> None:
        _ = target.guarded

    def perturb(
        self, target: Target, pixels: np.ndarray, labels: np.ndarray, feed: Feed, rng: np.random.Generator
    ) -> np.ndarray:
        low, high = np.maximum(pixels - self.radius, 0), np.minimum(pixels + self.radius, 1)
        x, momentum, going = pixels.copy(), np.zeros_like(pixels), np.arange(len(pixels))
        weights = np.full(len(pixels), 0.5, np.float32)
        for step in range(_STEPS):
            own = target.session.take(feed, going)
            lead, score, gradient = target.guarded.evasion(x[going], labels[going], own, weights[going])
            fooled = lead < -0.01
            weights[going] = (weights[going] * np.where(fooled, 1.3, 0.8)).clip(0.02, 50)
            left = ~(fooled & (score < 0.98))
            going, gradient = going[left], gradient[left]
            if not len(going):
                break
            momentum[going] = 0.5 * momentum[going] - gradient / (
                np.abs(gradient).mean((1, 2, 3), keepdims=True) + 1e-30
            )
            size = max(1 / 255, self.radius / 40) * (1 - 0.7 * step / _STEPS)
            x[going] = (x[going] + size * np.sign(momentum[going])).clip(low[going], high[going])
        return x
