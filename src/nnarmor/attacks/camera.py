"""Camera faults on pixels (N, C, H, W), at a severity from 1 to 5. Sizes scale with the image's side."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

SEVERITIES = (1, 2, 3, 4, 5)

Fault = Callable[[np.ndarray, int, np.random.Generator], np.ndarray]


def _grid(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre of each row and column, from 0 to 1."""
    height, width = pixels.shape[2:]
    return ((np.arange(height) + 0.5) / height)[:, None], (np.arange(width) + 0.5) / width


def _blur(pixels: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    sigma = (0.015, 0.025, 0.04, 0.06, 0.1)[severity - 1] * min(pixels.shape[2:])
    return ndimage.gaussian_filter(pixels, (0, 0, sigma, sigma), mode="nearest")


def _noise(pixels: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    return pixels + (0.02, 0.04, 0.08, 0.15, 0.3)[severity - 1] * rng.standard_normal(
        pixels.shape, np.float32
    )


def _fog(pixels: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """Light grey air of patchy density, by Koschmieder's law."""
    patches = ndimage.zoom(
        rng.uniform(0.7, 1.3, (len(pixels), 1, 4, 4)),
        (1, 1, *np.divide(pixels.shape[2:], 4)),
        order=1,
        mode="nearest",
    )
    through = np.exp(-(0.3, 0.6, 1.0, 1.6, 2.5)[severity - 1] * patches)
    return pixels * through + 0.85 * (1 - through)


def _glare(pixels: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    (y, x), (rows, columns) = rng.uniform(0.2, 0.8, (2, len(pixels), 1, 1, 1)), _grid(pixels)
    width = (0.08, 0.14, 0.22, 0.32, 0.45)[severity - 1]
    return pixels + 1.2 * np.exp(-((rows - y) ** 2 + (columns - x) ** 2) / (2 * width**2))


def _occlusion(pixels: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    side = np.sqrt((0.05, 0.15, 0.3, 0.5, 0.75)[severity - 1])
    (y, x), (rows, columns) = rng.uniform(0, 1 - side, (2, len(pixels), 1, 1, 1)), _grid(pixels)
    return np.where((rows >= y) & (rows < y + side) & (columns >= x) & (columns < x + side), 0.1, pixels)


def _dead_pixels(pixels: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """Half are stuck at black, and half at white."""
    draw = rng.random((len(pixels), 1, *pixels.shape[2:]), np.float32)
    share = (0.002, 0.01, 0.03, 0.08, 0.2)[severity - 1]
    return np.where(draw < share, draw < share / 2, pixels)


def _black_frame(pixels: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    """Exposure fails by degrees, down to no light at all."""
    return pixels * (0.3, 0.15, 0.07, 0.03, 0.0)[severity - 1]


FAULTS: dict[str, Fault] = {
    "blur": _blur,
    "noise": _noise,
    "fog": _fog,
    "glare": _glare,
    "occlusion": _occlusion,
    "dead-pixels": _dead_pixels,
    "black-frame": _black_frame,
}


def apply_fault(name: str, pixels: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    return FAULTS[name](pixels, severity, rng).clip(0, 1).astype(np.float32)
