"""Ranking metrics on scores."""

import numpy as np
from scipy.special import expit, logit

from nnarmor.base.rates import Estimate, rate


def _placements(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each score, the share of the others below it. A tie counts for half."""
    ordered = np.sort(others)
    return (np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")) / (
        2 * len(others)
    )


def auroc(normal: np.ndarray, strange: np.ndarray) -> Estimate | None:
    """The chance that a strange image outscores a normal one, with DeLong's interval on the logit scale."""
    if not (len(normal) and len(strange)):
        return None
    above, below = _placements(strange, normal), _placements(normal, strange)
    area, fewest = float(above.mean()), min(len(normal), len(strange))
    error = np.sqrt(above.var(ddof=1) / len(above) + below.var(ddof=1) / len(below)) if fewest > 1 else 0
    if error == 0:  # no overlap to estimate from: count the smaller set as independent pairs
        pairs = rate(round(area * fewest), fewest)
        assert pairs is not None
        return Estimate(area, min(pairs.low, area), max(pairs.high, area))
    margin = 1.96 * error / (area * (1 - area))
    return Estimate(area, float(expit(logit(area) - margin)), float(expit(logit(area) + margin)))


def roc(normal: np.ndarray, strange: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False-alarm and detection rates as the threshold falls."""
    cuts = np.unique(np.concatenate([normal, strange, [-np.inf]]))[::-1]
    false, true = (
        1 - np.searchsorted(np.sort(scores), cuts, "right") / len(scores) for scores in (normal, strange)
    )
    return false, true
