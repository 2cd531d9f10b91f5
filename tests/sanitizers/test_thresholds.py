import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnarmor import InputError
from nnarmor.sanitizers.thresholds import conformal, expected_rate


@given(st.integers(1, 3000), st.integers(1, 300))
def test_one_check_takes_the_order_statistic(count, per_mille):
    scores = np.random.default_rng(count).normal(size=(count, 1))
    rank = math.ceil((count + 1) * (1000 - per_mille) / 1000)
    if rank > count:
        with pytest.raises(InputError, match=f"needs {math.ceil(1000 / per_mille) - 1} "):
            conformal(scores, [1], per_mille / 1000)
    else:
        assert conformal(scores, [1], per_mille / 1000)[0] == np.sort(scores[:, 0])[rank - 1]


@pytest.mark.parametrize(("count", "correlation"), [(19, 0.5), (199, 0.0), (199, 0.9), (999, 0.5)])
def test_several_checks_keep_the_guarantee(count, correlation):
    """By simulation: the mean rate is the one asked for, and the stated interval covers 95% of draws."""
    rng = np.random.default_rng(0)

    def draw(rows):
        mixed = correlation**0.5 * rng.normal(size=(rows, 1)) + (1 - correlation) ** 0.5 * rng.normal(
            size=(rows, 3)
        )
        return mixed * [1, 3, 0.5] + [0, -2, 1]

    field = draw(40_000)
    rates = np.array(
        [(field > conformal(draw(count), [0.6, 0.3, 0.1], 0.05)).any(1).mean() for _ in range(600)]
    )
    stated = expected_rate(count, 0.05)
    assert abs(rates.mean() - 0.05) < 3 * rates.std() / np.sqrt(len(rates)) + 0.003
    assert 0.91 < ((rates > stated.low) & (rates < stated.high)).mean() < 0.98


def test_each_check_gets_its_share_whatever_its_scale():
    scores = np.random.default_rng(0).normal(size=(10_000, 2)) * [1, 100]
    shares = (scores > conformal(scores, [0.75, 0.25], 0.04)).mean(0)
    np.testing.assert_allclose(shares, [0.03, 0.01], atol=0.001)
